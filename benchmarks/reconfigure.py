"""Times `Engine.reconfigure`: the first visit to each strategy, and a return to it."""

import argparse
import statistics
import time
from collections.abc import Sequence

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-batch", type=int, nargs="+", default=[1, 8])
    arguments = parser.parse_args()
    print("| Mode | max_batch | First visit, ms | Return, ms |\n|---|--:|--:|--:|")
    for mode, placement in _PLACEMENTS.items():
        strategies = [Strategy(mode, length) for length in range(2, 9)]
        for batch in arguments.max_batch:
            widest = {"mode": mode, "draft_length": 16, "fan_out_budget": 48, "max_batch": batch}
            with Engine.from_models(
                arguments.target, arguments.draft, placement=placement, int8_draft=True, **widest
            ) as engine:
                first, again = (1e3 * median_seconds(engine, strategies) for _ in range(2))
            print(f"| {mode.upper()} | {batch} | {first:.1f} | {again:.1f} |", flush=True)


if __name__ == "__main__":
    main()
