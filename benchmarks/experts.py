"""Times a mixture of experts' verifies on its own answers, against the bandwidth and the tuner's predictions.

The search's cost model is fitted to some row counts, and judged on others. Needs a quiet machine.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import cycle
from typing import NamedTuple

from benchmarks.findings import Finding, print_findings
from benchmarks.prompts import add_prompts, read_prompts
from benchmarks.tables import print_table
from ssd_kernels.formats import ROUNDED
from ssd_kernels.profiling import multiply_rate, read_bandwidth
from ssd_kernels.settings import pack_settings
from ssd_runtime import Engine, SamplingParams
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.hardware.binding import assign
from ssd_runtime.hardware.memory import Resident
from ssd_runtime.policy import Strategy
from ssd_runtime.spec import EngineSpec, Options
from ssd_runtime.steps.segment import Segment
from ssd_runtime.steps.target import TargetRunner
from ssd_tune.measure.clock import Timing
from ssd_tune.plan import Figures
from ssd_tune.plan.roofline import Traffic, timers
from ssd_tune.plan.rounds import RoundShape
from ssd_tune.search.candidates import Candidate, Deployment, ForwardCost
from ssd_tune.search.passes.predict.cost_model import CostModel, Timed

JUDGED, FITTED = (1, 4, 8), (2, 3, 6, 12)
_PROMPTS, _TOKENS, _PASSES_A_TURN = 6, 64, 4
_BANDWIDTH_SHARE, _MOST_ERROR = 0.75, 0.1


class Turn(NamedTuple):
    rows: int
    time: float
    seconds: float


def strategy_for(rows: int) -> Strategy:
    return Strategy("sd", rows - 1, proposer="lookup") if rows > 1 else Strategy("ar")


def time_turns(
    runner: TargetRunner, spec: EngineSpec, texts: Sequence[list[int]], seconds: float
) -> tuple[list[Turn], list[float]]:
    """Times each row count in turn at the same places, and reads the bandwidth after one row's turn."""
    pages, chunk, settings = (
        spec.capacity.pages_for(max(map(len, texts))),
        spec.capacity.prefill_chunk,
        pack_settings(),
    )
    tables = [range(index * pages, (index + 1) * pages) for index in range(len(texts))]
    for text, table in zip(texts, tables, strict=True):
        for start in range(0, len(text), chunk):
            runner.prefill(Segment(text[start : start + chunk], start, table, settings))
    backs = range(max(FITTED), _TOKENS, 5)
    places = cycle(
        (text, table, len(text) - back) for back in backs for text, table in zip(texts, tables, strict=True)
    )
    turns, bandwidths, deadline = [], [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        own = [next(places) for _ in range(_PASSES_A_TURN)]
        for rows in sorted(JUDGED + FITTED, reverse=True):
            verify = partial(runner.verify, strategy=strategy_for(max(FITTED) if rows > 1 else 1), q={})
            segments = [Segment(text[at : at + rows], at, table, settings) for text, table, at in own]
            verify(segments[-1:])  # the first one captures its step
            started = time.perf_counter()
            for segment in segments:
                verify([segment])
            turns.append(Turn(rows, started, (time.perf_counter() - started) / len(segments)))
        bandwidths.append(read_bandwidth(runner.backend))
    return turns, bandwidths


def fitted_seconds(deployment: Deployment, turns: Sequence[Turn]) -> dict[int, float]:
    """Fits the cost model to the turns of FITTED rows, and returns what it predicts for the JUDGED."""

    def round_of(rows: int) -> tuple[Candidate, RoundShape]:
        return Candidate(deployment, strategy_for(rows), 1, "default"), RoundShape.of(
            strategy_for(rows), 1, 0
        )

    model, trials = CostModel(), []
    for rows, started, seconds in turns:
        if rows in FITTED:
            trials.append(Timed(*round_of(rows), math.log(seconds), Timing(started, "sd"), whole=False))
            model = model.fitted_to(trials[:]) if len(trials) % len(FITTED) == 0 else model
    return dict(zip(JUDGED, map(math.exp, model.predicted(list(map(round_of, JUDGED))).logs), strict=True))


def measure(arguments: argparse.Namespace) -> list[Finding]:
    prompts, widest = read_prompts(arguments)[:_PROMPTS], strategy_for(max(FITTED))
    with Engine.from_models(
        arguments.target, proposer="lookup", draft_length=widest.draft_length, quantize=arguments.quantize
    ) as engine:
        outputs = engine.generate(prompts, SamplingParams(max_tokens=_TOKENS, temperature=0, ignore_eos=True))
    spec, texts = (
        engine.spec,
        [[*each, *output.token_ids] for each, output in zip(prompts, outputs, strict=True)],
    )
    assignment, config, cores = assign(spec.placement), read_config(spec.target), spec.placement.target_cores
    runner = TargetRunner(spec, assignment.binding.ranks[0], Options())
    with closing(runner.backend):
        turns, bandwidths = time_turns(runner, spec, texts, arguments.seconds)
        bandwidth, flops = statistics.mean(bandwidths), multiply_rate(runner.backend, config.dtype)

    work = (
        assignment,
        Resident(config, spec.numerics.kv),
        None,
        Traffic(1, round(statistics.mean(map(len, texts))), 0),
    )
    assumed, _ = timers(*work, Figures())
    planned, _ = timers(*work, Figures(core_bandwidth=bandwidth / cores, core_flops=flops / cores))
    assert assumed and planned
    fitted = fitted_seconds(Deployment("", spec, assignment.binding, ForwardCost.of(assumed), None, 0), turns)
    by_rows = {
        rows: [each.seconds for each in turns if each.rows == rows] for rows in sorted(JUDGED + FITTED)
    }
    measured = {rows: statistics.mean(each) for rows, each in by_rows.items()}

    print(f"{len(bandwidths)} turns, at {bandwidth / 1e9:.1f} GB/s and {flops / 1e9:.0f} GFLOP/s.\n")
    lines = []
    for rows, seconds in measured.items():
        model = f"{fitted[rows] / seconds - 1:+.0%}" if rows in fitted else "fitted"
        plan = f"{planned.seconds(rows) / seconds - 1:+.0%}"
        lines.append((rows, f"{1e3 * seconds:.1f}", f"{seconds / measured[1]:.2f}", plan, model))
    print_table(("Rows", "ms", "Over one row", "`plan` at these rates", "The fitted cost model"), lines)
    active = config.shapes().streamed_bytes
    shares = [active / seconds / rate for seconds, rate in zip(by_rows[1], bandwidths, strict=True)]
    share, error = statistics.median(shares), max(abs(fitted[rows] / measured[rows] - 1) for rows in JUDGED)
    return [
        Finding(
            f"One row's share of the bandwidth, for {active / 1e6:.0f} MB of active weights",
            f"{share:.0%} ({min(shares):.0%}–{max(shares):.0%})",
            f"at least {_BANDWIDTH_SHARE:.0%}",
            share >= _BANDWIDTH_SHARE,
        ),
        Finding(
            "The cost model's largest error",
            f"{error:.0%}",
            f"at most {_MOST_ERROR:.0%}",
            error <= _MOST_ERROR,
        ),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--quantize", choices=list(ROUNDED), help="rounds the target")
    add_prompts(parser)
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    return print_findings(lambda scratch: measure(arguments))


if __name__ == "__main__":
    sys.exit(main())
