"""Whole searches on simulated machines, judged against the speeds that those machines really have."""

import argparse
import math
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median

from benchmarks.tables import print_table
from benchmarks.tuner.methods import PLAIN, Picks, black_box
from ssd_tune.search.study.studies import quiet_optuna
from tests.support.simulation import MACHINES, SimulatedRunner, chain_space, make_search, simulate, truth_of
from tests.support.simulation.truth import Truth

_HORIZON = 10  # budgets
Progress = list[tuple[float, bool]]
"""The time of each pick, and whether it is within 3% of the optimum."""


@dataclass(frozen=True)
class Verdict:
    holds: bool
    half_width: float
    """Relative to the speed-up. Infinite if there was no interval."""
    of_optimum: float
    of_ideal_tiles: float
    confirmed: bool
    of_budget: float
    progress: Progress


def judge(machine: str, budget: float, seed: int) -> Verdict:
    with quiet_optuna():
        found = simulate(machine, seed, seconds=budget, space=chain_space())
    ranking, truth, seconds = found.measured.ranking, found.truth, found.runner.now()
    if not {"winner", "ar"} <= ranking.roles.keys():
        return Verdict(False, math.inf, 0.0, 0.0, False, seconds / budget, [])
    winner, plain = (ranking.roles[role].candidates[0] for role in ("winner", "ar"))
    speed, claim = truth.speed(winner), ranking.speedups[winner]
    is_bounded = claim.low is not None
    return Verdict(
        holds=is_bounded and claim.low <= speed / truth.speed(plain) <= claim.high,
        half_width=(claim.high - claim.low) / 2 / claim.value if is_bounded else math.inf,
        of_optimum=speed / truth.optimum()[1],
        of_ideal_tiles=speed / truth.optimum(tiles="ideal")[1],
        confirmed=ranking.confirmed,
        of_budget=seconds / budget,
        progress=progress([*found.picks, (seconds, winner)], truth),
    )


def search_plainly(machine: str, method: str, horizon: float, trial: tuple[int, int], seed: int) -> Progress:
    runner = SimulatedRunner(MACHINES[machine](seed), seed)
    with quiet_optuna():
        problem, _ = make_search(runner, space=chain_space())
        picks = black_box(problem, runner, method, horizon, *trial)
    return progress(picks, truth_of(runner, problem))


def progress(picks: Picks, truth: Truth) -> Progress:
    """Judges each pick on default tiles and on the search's last ones. Either may count, so that no method
    is judged against tiles that it did not yet have."""
    on_default, on_tuned = truth.optimum(tiles="default")[1], truth.optimum()[1]
    shares = {
        pick: max(truth.speed(replace(pick, tiles="default")) / on_default, truth.speed(pick) / on_tuned)
        for pick in {pick for _, pick in picks}
    }
    return [(seconds, shares[pick] >= 0.97) for seconds, pick in picks]


def run(arguments: argparse.Namespace) -> None:
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))
    seeds, searches, times = range(arguments.seeds), [], []
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for machine in arguments.machine:
            budget = arguments.budget or MACHINES[machine](0).budget
            verdicts = list(pool.map(partial(judge, machine, budget), seeds))
            searches.append([machine, f"{budget:g} s", *_summary(verdicts)])
            if arguments.samplers:
                horizon, trial = _HORIZON * budget, (arguments.trial_prompts, arguments.trial_tokens)
                plain = [
                    list(pool.map(partial(search_plainly, machine, each, horizon, trial), seeds))
                    for each in PLAIN
                ]
                methods = [[each.progress for each in verdicts], *plain]
                times.append(
                    [machine, f"{horizon:g} s", *(_time_for_half(each, horizon) for each in methods)]
                )
    print(f"Simulated, {arguments.seeds} seeds for each machine.\n")
    header = ["Machine", "Budget", "Interval holds", "Median half-width", "Within 2% of the optimum"]
    header += [
        "Median winner / optimum on ideal tiles",
        "Confirmed",
        "and within ±5%",
        "Budget used: worst",
        "median",
    ]
    print_table(header, searches)
    if times:
        print("When half of the seeds first have a pick within 3%. Every method pays for its loads.\n")
        print_table(["Machine", "Horizon", "ssd-tune", *PLAIN], times)


def _summary(verdicts: Sequence[Verdict]) -> list[str]:
    used = [each.of_budget for each in verdicts]
    return [
        f"{fmean(each.holds for each in verdicts):.1%}",
        f"±{median(each.half_width for each in verdicts):.1%}",
        f"{fmean(each.of_optimum >= 0.98 for each in verdicts):.1%}",
        f"{median(each.of_ideal_tiles for each in verdicts):.3f}",
        f"{fmean(each.confirmed for each in verdicts):.1%}",
        f"{fmean(each.confirmed and each.half_width <= 0.05 for each in verdicts):.1%}",
        f"{max(used):.1%}",
        f"{median(used):.1%}",
    ]


def _time_for_half(seeds: Sequence[Progress], horizon: float) -> str:
    good = [False] * len(seeds)
    for seconds, seed, is_good in sorted((t, n, ok) for n, each in enumerate(seeds) for t, ok in each):
        good[seed] = is_good
        if fmean(good) >= 0.5:
            return f"{seconds:.0f} s"
    return f"over {horizon:g} s"
