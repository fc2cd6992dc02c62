"""A tuned policy against each single mode's best on the policy's placement, at each concurrency."""

import argparse
from dataclasses import replace

from benchmarks.tuner.lab import open_lab, problem_of_search
from benchmarks.tuner.tables import print_table
from benchmarks.tuner.yardstick import Yardstick, average, ratio
from ssd_runtime import Engine
from ssd_runtime.policy import Policy
from ssd_runtime.spec import Options
from ssd_tune.measure import Load, Sample, alternate, run_load
from ssd_tune.measure.interference import InterferenceMonitor
from ssd_tune.results.search_record import read_record
from ssd_tune.search.proposers import setups_of
from ssd_tune.search.site import Setup, Site
from ssd_tune.search.space import SearchSpace

_SCREENED = 3
_SCREEN_PASSES, _FINAL_PASSES = 4, 6


def run(arguments: argparse.Namespace) -> None:
    record = read_record(arguments.folder)
    problem, won = problem_of_search(record, arguments.folder), record.evidence.contender("winner")
    if won is None or problem.earlier is None:
        raise SystemExit("That search has no winner.")
    with open_lab(problem, arguments.store) as lab:
        site = lab.site_of(won)
        yardstick = lab.yardstick([site])
    # Where AR won throughout, the frozen file has no draft for the other modes.
    spec = problem.earlier.spec if won.draft else replace(site.spec, tiles=problem.earlier.tiles)
    folder, rows = problem.settings.cache_dir, []
    with Engine(spec, binding=site.binding, options=Options(cache_dir=folder and str(folder))) as engine:

        def run_under(policy: Policy | None, setup: Setup, load: Load) -> Sample:
            engine.reconfigure(policy or Policy.always(setup.strategy))
            watch = InterferenceMonitor(site.binding, site.gpus)
            return replace(run_load(engine, load), disturbance=watch.disturbance())

        def speed(setup: Setup, policy: Policy | None, passes: int) -> float:
            yardstick.run = lambda setup, load: run_under(policy, setup, load)
            return yardstick.speed(setup, yardstick.time(setup, passes))

        for level in problem.prompts.concurrency:
            tuned = Setup(site, won.policy.at(level), level)
            run_under(won.policy, tuned, problem.prompts.for_trial(level, 2))  # fills the prefix cache
            runs = {"policy": (tuned, won.policy)}
            for mode in site.modes:
                timed: dict[Setup, float] = {}
                while found := _next(yardstick, site, level, replace(problem.space, mode=(mode,)), timed):
                    timed[found] = speed(found, None, _SCREEN_PASSES)
                runs[mode] = (max(timed, key=timed.__getitem__), None)
            speeds = alternate(
                {name: lambda _, each=each: speed(*each, _FINAL_PASSES) for name, each in runs.items()},
                arguments.rounds,
            )
            best = max(site.modes, key=lambda mode: average(speeds[mode]).value)
            cells = [f"{runs[name][0].strategy.label}: {average(speeds[name]).text()}" for name in runs]
            rows.append([level, *cells, ratio(speeds["policy"], speeds[best]).text(3)])
    modes = [f"Best {mode.upper()}" if mode != "ar" else "AR" for mode in site.modes]
    print_table(["Concurrency", "Tuned policy, tok/s", *modes, "Policy over the best mode"], rows)
    print(f"On {site.name}. Each mode's best is the fastest of its {_SCREENED} best predictions.")
    print(yardstick.note())


def _next(
    yardstick: Yardstick, site: Site, level: int, space: SearchSpace, timed: dict[Setup, float]
) -> Setup | None:
    """The best prediction at a draft length that has not been timed."""
    lengths, predictor = {each.strategy.lookahead for each in timed}, yardstick.predictor
    setups = setups_of(site, level, space, predictor.replayer(site).geometric)
    setups = [each for each in setups if each.strategy.lookahead not in lengths]
    if len(timed) == _SCREENED or not setups:
        return None
    speeds = predictor.predict(setups)
    return setups[speeds.index(max(speeds))]
