"""Times `Engine.reconfigure`: the first visit to each strategy, and a return to it."""

import argparse
import statistics
import time
from collections.abc import Iterator, Sequence

from benchmarks.prompts import add_models
from benchmarks.tables import print_table
from ssd_runtime import Engine
from ssd_runtime.placement import Placement
from ssd_runtime.policy import Policy, Strategy

_PLACEMENTS = {
    "sd": Placement("cpu", draft="shared", target_cores=2),
    "ssd": Placement("cpu", draft="cpu", target_cores=1, draft_cores=1),
}


def median_seconds(engine: Engine, strategies: Sequence[Strategy]) -> float:
    seconds = []
    for strategy in strategies:
        start = time.perf_counter()
        engine.reconfigure(Policy.always(strategy))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def _rows(arguments: argparse.Namespace) -> Iterator[tuple[object, ...]]:
    for mode, placement in _PLACEMENTS.items():
        strategies = [Strategy(mode, length) for length in range(2, 9)]
        for batch in arguments.max_batch:
            widest = {"mode": mode, "draft_length": 16, "fan_out_budget": 48, "max_batch": batch}
            with Engine.from_models(
                arguments.target, arguments.draft, placement=placement, int8_draft=True, **widest
            ) as engine:
                first, again = (1e3 * median_seconds(engine, strategies) for _ in range(2))
            yield mode.upper(), batch, f"{first:.1f}", f"{again:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_models(parser)
    parser.add_argument("--max-batch", type=int, nargs="+", default=[1, 8])
    print_table(("Mode", "max_batch", "First visit, ms", "Return, ms"), _rows(parser.parse_args()))


if __name__ == "__main__":
    main()
