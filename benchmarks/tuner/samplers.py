"""Our search against plain random search and plain TPE: the true speed of each one's pick, over time."""

import argparse
from pathlib import Path
from statistics import fmean

import optuna
from matplotlib.figure import Figure

from benchmarks.tuner.lab import open_lab
from benchmarks.tuner.methods import Picks, black_box, ours
from benchmarks.tuner.tables import print_table
from benchmarks.tuner.yardstick import average
from ssd_runtime.policy import Strategy
from ssd_tune.search.candidates import Candidate

_MOMENTS, _PASSES = 8, 5
_PLAIN = {"Random": optuna.samplers.RandomSampler, "TPE": optuna.samplers.TPESampler}
_FIXED = ["space.tiles=default", "max_context=512"]  # a small KV pool lets every engine stay loaded


def run(arguments: argparse.Namespace) -> None:
    runs: dict[str, list[Picks]] = {name: [] for name in ("ssd-tune", *_PLAIN)}
    with open_lab([*_FIXED, *arguments.settings], arguments.store) as lab:
        problem, seconds = lab.problem, arguments.budget
        if not lab.runner.fit_together(problem.deployments):
            raise SystemExit("The engines do not fit in memory together. Add space.int8_draft=true.")
        yardstick, concurrency = lab.yardstick(problem.deployments), problem.prompts.concurrency[0]
        for deployment in problem.deployments:  # loading and compiling are charged to no method
            first = Candidate(deployment, Strategy(deployment.modes[-1]), concurrency, problem.space.tiles[0])
            lab.runner.run(first, problem.prompts.for_trial(concurrency, 2))
        for seed in range(arguments.seeds):
            runs["ssd-tune"].append(ours(lab, seconds, seed, arguments.cached_trace))
            for name, sampler in _PLAIN.items():
                runs[name].append(black_box(lab, seconds, sampler(seed=seed), arguments.trial_tokens))
        moments = [seconds * (index + 1) / _MOMENTS for index in range(_MOMENTS)]
        held = {name: [[_pick_at(picks, at) for at in moments] for picks in runs[name]] for name in runs}
        picked = dict.fromkeys(pick for seeds in held.values() for row in seeds for pick in row if pick)
        speeds = yardstick.side_by_side(list(picked), arguments.rounds, _PASSES)

    def value(pick: Candidate | None) -> float:
        return average(speeds[pick]).value if pick else 0.0

    curves = {name: [list(map(value, row)) for row in seeds] for name, seeds in held.items()}
    print_table(
        ["Method", "Seed", "Trials", f"Pick at {seconds:g} s", "tok/s"],
        [
            [
                name,
                seed,
                _trials(runs[name][seed], seconds),
                row[-1] and row[-1].label,
                f"{value(row[-1]):.1f}",
            ]
            for name, seeds in held.items()
            for seed, row in enumerate(seeds)
        ],
    )
    print_table(
        ["Mean tok/s of the pick", *(f"{at:.3g} s" for at in moments)],
        [[name, *(f"{each:.1f}" for each in _means(seeds))] for name, seeds in curves.items()],
    )
    trace = "reuses a cached trace at no charge" if arguments.cached_trace else "pays for a trace in each run"
    print(
        f"Engines stay loaded and run on default tiles. ssd-tune {trace}, and gets "
        f"no confirm pass. A method with no pick yet counts as 0. {yardstick.note()}"
    )
    _plot(moments, curves, arguments.plot)


def _pick_at(picks: Picks, moment: float) -> Candidate | None:
    return next((pick for at, pick in reversed(picks) if at <= moment), None)


def _trials(picks: Picks, seconds: float) -> int:
    return sum(at <= seconds for at, _ in picks)


def _means(seeds: list[list[float]]) -> list[float]:
    return [fmean(column) for column in zip(*seeds, strict=True)]


def _plot(moments: list[float], curves: dict[str, list[list[float]]], path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel="Seconds of search", ylabel="tok/s of the best config so far")
    for index, (name, seeds) in enumerate(curves.items()):
        for values in seeds:
            axes.plot(moments, values, color=f"C{index}", alpha=0.3, linewidth=1)
        axes.plot(moments, _means(seeds), "o-", color=f"C{index}", linewidth=2.2, label=name)
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend(title="Mean, with each seed in a thin line", loc="lower right")
    axes.grid(alpha=0.25)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
