"""A finished search: its time, its cost model, and its winner against a full grid."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from benchmarks.tuner.lab import Lab, reopen_search
from benchmarks.tuner.tables import print_table
from benchmarks.tuner.yardstick import Yardstick, average, ratio
from ssd_tune.results.search_record import SearchRecord, read_record
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.passes.tiles import tune_deployment

_GRID_PASSES, _FINAL_PASSES = 4, 8
_TILE_SECONDS = 5.0  # only for a placement that the frozen file has no tiles for


def run(arguments: argparse.Namespace) -> None:
    record = read_record(arguments.folder)
    _print_search(record)
    with reopen_search(record, arguments.folder, arguments.store) as lab:
        problem, won = lab.problem, record.evidence.contender("winner")
        if won is None:
            raise SystemExit("That search has no winner.")
        concurrency = problem.prompts.concurrency[0]
        winner = Candidate(
            lab.deployment_of(won), won.policy.at(concurrency), concurrency, problem.space.tiles[0]
        )
        yardstick, grid = lab.yardstick(problem.deployments), dict[Candidate, float]()
        # The winner's deployment goes last, so that it stays loaded.
        for deployment in sorted(problem.deployments, key=lambda each: each == winner.deployment):
            if problem.space.tiles != ("default",):
                tune_deployment(problem, deployment, _TILE_SECONDS, lab.runner)
            cells = {
                cell: yardstick.time(cell, _GRID_PASSES)
                for cell in _cells(lab, yardstick, deployment, concurrency)
            }
            grid |= {cell: yardstick.speed(cell, timed) for cell, timed in cells.items()}
        _print_grid(grid)
        leaders = sorted(grid, key=grid.__getitem__, reverse=True)[: arguments.leaders]
        speeds = yardstick.side_by_side([winner, *leaders], arguments.rounds, _FINAL_PASSES)
    best = max(leaders, key=lambda each: average(speeds[each]).value)
    print_table(
        ["Measured again, side by side", "tok/s", "Over the grid's best"],
        [
            [
                f"{each.label} (the search's winner)" if each == winner else each.label,
                average(found).text(),
                "1" if each == best else ratio(found, speeds[best]).text(3),
            ]
            for each, found in speeds.items()
        ],
    )
    print(f"{yardstick.note()} SSD runs at the fan-out that is predicted best for its K.")


def _cells(lab: Lab, yardstick: Yardstick, deployment: Deployment, concurrency: int) -> Iterator[Candidate]:
    """Each mode and K. The cost model learns from one cell before it picks the next one's fan-out."""
    predictor, space = yardstick.predictor, lab.problem.space
    space = replace(space, fallback=("draft",) if "draft" in space.fallback else space.fallback)
    cells: dict[tuple[str, int], list[Candidate]] = {}
    for candidate in predictor.candidates(deployment, concurrency, space):
        cells.setdefault((candidate.strategy.mode, candidate.strategy.lookahead), []).append(candidate)
    for candidates in cells.values():
        speeds = yardstick.predictor.predict(candidates)
        yield max(speeds, key=speeds.__getitem__)


def _print_search(record: SearchRecord) -> None:
    seconds, budget = record.evidence.seconds, record.budget_seconds
    errors = [abs(t.predicted / t.measured - 1) for t in record.trials if t.predicted and t.measured]
    passes = ", ".join(f"{name} {spent:.0f} s" for name, spent in record.pass_seconds.items())
    print_table(
        ["The search", ""],
        [
            ["Time until it wrote its files", f"{seconds:.0f} s of {budget:.0f} s ({seconds / budget:.0%})"],
            ["Passes", passes],
            ["Trials", len(record.trials)],
            ["Cost model's median error, before a config's first trial", f"{record.cost_model_error:.1%}"],
            ["Cost model's median error, before each trial", f"{median(errors):.1%}"],
        ],
    )


def _print_grid(grid: dict[Candidate, float]) -> None:
    lengths = sorted({each.strategy.lookahead for each in grid})
    rows: dict[tuple[str, str], dict[int, str]] = {}
    for candidate, speed in grid.items():
        row = rows.setdefault((candidate.deployment.name, candidate.strategy.mode.upper()), {})
        row[candidate.strategy.lookahead] = f"{speed:.1f}"
    print_table(
        ["Grid, tok/s", "Mode", *(f"K={length}" for length in lengths)],
        [[*key, *(row.get(length, "") for length in lengths)] for key, row in sorted(rows.items())],
    )
