"""Counts a step of Llama 70B, then and now, and of models with experts or windows. Predicts H100 times."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu import counting, h100
from benchmarks.gpu.counting import PREFILL_ROWS, RANKS, Op
from benchmarks.gpu.models import MODELS
from benchmarks.tables import print_table
from ssd_runtime.policy import MAX_DRAFT_LENGTH, Strategy
from ssd_runtime.speculation.imposed import hit_rate
from ssd_tune.plan.rounds import RoundModel, RoundShape

FIRST_RELEASE = "7e01a0c"
_ROOT = Path(__file__).resolve().parents[2]
_ROWS, _ACCEPTANCES, _BRANCHES = (1, 8, 32, PREFILL_ROWS), (0.8, 0.87), 24
_OTHERS = (("Qwen3-30B-A3B", 1), ("Qwen3-30B-A3B-FP8", 1), ("Mixtral-8x7B", 4), ("Gemma-3-27B", 1))
_LONG_CONTEXT = 8192
_GOALS = {"ar": 70, "sd": 260, "ssd": 400}


@dataclass(frozen=True)
class Steps(RoundModel):
    """One version's ops by row count: those of a rank of the target, and of the int8 draft."""

    ranks: int
    target: Mapping[int, list[Op]]
    draft: Mapping[int, list[Op]]
    graph_mixing: bool
    contention: float = 0.0

    def target_pass(self, rows: float) -> float:
        device = h100.device_seconds(self.target[round(rows)], self.ranks, self.graph_mixing)
        return device + h100.HOST * h100.MICROSECOND

    def draft_pass(self, rows: float) -> float:
        return h100.device_seconds(self.draft[max(1, round(rows))], 1, self.graph_mixing)

    def speed(self, strategy: Strategy, acceptance: float) -> float:
        seconds = float(self.parts(RoundShape.of(strategy, 1, hit_rate(_BRANCHES))).seconds)
        exchange = h100.DRAFT_EXCHANGE * h100.MICROSECOND if strategy.lookahead else 0
        return sum(acceptance**depth for depth in range(strategy.lookahead + 1)) / (seconds + exchange)


def run(arguments: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory(prefix="ssd-before-") as folder:
        archive = subprocess.run(["git", "archive", arguments.before], cwd=_ROOT, capture_output=True)
        if archive.returncode:
            print(
                f"Cannot read the commit {arguments.before}: {archive.stderr.decode().strip()}",
                file=sys.stderr,
            )
            return 2
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        before, after = _count(Path(folder)), _count(_ROOT)
    header = [
        "GPUs",
        "Rows",
        "Launches",
        "Weights, GB",
        "Spilled sums, MB",
        "NCCL calls",
        "From other GPUs, MB",
    ]
    rows = [
        [ranks, count, *_changes(_figures(before[ranks], count), _figures(after[ranks], count))]
        for ranks in RANKS
        for count in _ROWS
    ]
    print_table([*header, "Predicted ms"], rows)
    rows = [
        [ranks, f"{rate:.0%}", *_changes(_speeds(before[ranks], rate), _speeds(after[ranks], rate))]
        for ranks in RANKS
        for rate in _ACCEPTANCES
    ]
    header = ["Target's GPUs", "Acceptance", *(f"{mode.upper()}, predicted tok/s" for mode in _GOALS)]
    print_table(header, [*rows, ["Goal, on 4", "", *_GOALS.values()]])
    header = ["Model", "GPUs", "Rows", "Launches", "Weights, GB", "Keys and values, MB", "Predicted ms"]
    print_table(header, [row for name, ranks in _OTHERS for row in _other_model(name, ranks)])
    return 0


def _other_model(name: str, ranks: int) -> Iterator[list[object]]:
    steps = Steps(ranks, counting.steps(MODELS[name], ranks, context=_LONG_CONTEXT), {}, graph_mixing=False)
    for rows in _ROWS:
        launches, weights, *_, milliseconds = _figures(steps, rows)
        keys = sum(op.other for op in steps.target[rows] if op.name == "attend")
        yield [name, ranks, rows, launches, weights, f"{keys / 1e6:,.0f}", milliseconds]


def _count(tree: Path) -> dict[int, Steps]:
    """Runs the counting script on the code in `tree`, and returns its steps by the number of ranks."""
    path = os.pathsep.join(str(tree / folder) for folder in ("", "runtime", "kernels"))
    command = [sys.executable, "-P", counting.__file__]
    output = subprocess.check_output(command, cwd=tree, env=os.environ | {"PYTHONPATH": path})
    found = json.loads(output)

    def by_rows(steps: Mapping[str, Any]) -> dict[int, list[Op]]:
        return {int(rows): [Op(**op) for op in ops] for rows, ops in steps.items()}

    draft = by_rows(found["draft"])
    return {n: Steps(n, by_rows(found["targets"][str(n)]), draft, found["graph_mixing"]) for n in RANKS}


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


def _changes(before: list[str], after: list[str]) -> list[str]:
    return [old if old == new else f"{old} → {new}" for old, new in zip(before, after, strict=True)]
