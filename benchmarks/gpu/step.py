"""Counts a step of Llama 70B, and of models with experts or windows. Predicts H100 times."""

import argparse
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from benchmarks.gpu import counting, h100
from benchmarks.gpu.counting import PREFILL_ROWS, RANKS, Op
from benchmarks.gpu.models import MODELS
from benchmarks.tables import print_table
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.policy import MAX_DRAFT_LENGTH, Strategy
from ssd_runtime.speculation.imposed import hit_rate
from ssd_tune.plan.rounds import RoundModel, RoundShape
from ssd_tune.settings import ModelSettings, load_group

_ROWS, _ACCEPTANCES, _BRANCHES = (1, 8, 32, PREFILL_ROWS), (0.8, 0.87), 24
_OTHERS = (("Qwen3-30B-A3B", 1), ("Qwen3-30B-A3B-FP8", 1), ("Mixtral-8x7B", 4), ("Gemma-3-27B", 1))
_LONG_CONTEXT = 8192


@dataclass(frozen=True)
class Steps(RoundModel):
    """Ops by row count: those of a rank of the target, and of the int8 draft."""

    ranks: int
    target: Mapping[int, list[Op]]
    draft: Mapping[int, list[Op]]
    contention: float = 0.0

    def target_pass(self, rows: float) -> float:
        device = h100.device_seconds(self.target[round(rows)], self.ranks)
        return device + h100.HOST * h100.MICROSECOND

    def draft_pass(self, rows: float) -> float:
        return h100.device_seconds(self.draft[max(1, round(rows))], 1)

    def speed(self, strategy: Strategy, acceptance: float) -> float:
        seconds = float(self.parts(RoundShape.of(strategy, 1, hit_rate(_BRANCHES))).seconds)
        exchange = h100.DRAFT_EXCHANGE * h100.MICROSECOND if strategy.lookahead else 0
        return sum(acceptance**depth for depth in range(strategy.lookahead + 1)) / (seconds + exchange)


def run(arguments: argparse.Namespace) -> int:
    models = load_group(ModelSettings, "model", "llama3-70b").for_planning()
    target, draft = read_config(models.target_source), read_config(models.draft_sources[0])
    drafting = counting.steps(draft, 1, int8=True)
    steps = [Steps(ranks, counting.steps(target, ranks), drafting) for ranks in RANKS]
    header = [
        "GPUs",
        "Rows",
        "Launches",
        "Weights, GB",
        "Spilled sums, MB",
        "NCCL calls",
        "From other GPUs, MB",
    ]
    rows = [[each.ranks, count, *_figures(each, count)] for each in steps for count in _ROWS]
    print_table([*header, "Predicted ms"], rows)
    rows = [[each.ranks, f"{rate:.0%}", *_speeds(each, rate)] for each in steps for rate in _ACCEPTANCES]
    header = ["Target's GPUs", "Acceptance", *(f"{mode}, predicted tok/s" for mode in ("AR", "SD", "SSD"))]
    print_table(header, rows)
    header = ["Model", "GPUs", "Rows", "Launches", "Weights, GB", "Keys and values, MB", "Predicted ms"]
    print_table(header, [row for name, ranks in _OTHERS for row in _other_model(name, ranks)])
    return 0


def _other_model(name: str, ranks: int) -> Iterator[list[object]]:
    steps = Steps(ranks, counting.steps(MODELS[name], ranks, context=_LONG_CONTEXT), {})
    for rows in _ROWS:
        launches, weights, *_, milliseconds = _figures(steps, rows)
        keys = sum(op.other for op in steps.target[rows] if op.name == "attend")
        yield [name, ranks, rows, launches, weights, f"{keys / 1e6:,.0f}", milliseconds]


def _figures(steps: Steps, rows: int) -> list[str]:
    ops = steps.target[rows]
    collectives = sum(op.name == "collective" for op in ops)
    return [
        str(len(ops) - collectives),
        f"{sum(op.weights for op in ops) / 1e9:.2f}",
        f"{sum(op.spilled for op in ops) / 1e6:,.0f}",
        str(collectives),
        f"{sum(op.received for op in ops) / 1e6:,.0f}",
        f"{steps.target_pass(rows) * 1e3:.1f}",
    ]


def _speeds(steps: Steps, acceptance: float) -> list[str]:
    """Returns AR's speed, then SD's and SSD's at their best draft lengths."""
    cells = [f"{steps.speed(Strategy('ar'), acceptance):.0f}"]
    for mode in ("sd", "ssd"):
        strategies = [
            Strategy(mode, length, fan_out_budget=_BRANCHES) for length in range(1, MAX_DRAFT_LENGTH + 1)
        ]
        speed, length = max((steps.speed(each, acceptance), each.draft_length) for each in strategies)
        cells.append(f"{speed:.0f} (K={length})")
    return cells
