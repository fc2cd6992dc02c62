"""A tuned policy against each single mode's best on the policy's placement, at each concurrency."""

import argparse
from dataclasses import replace

from benchmarks.tuner.lab import reopen_search
from benchmarks.tuner.tables import print_table
from benchmarks.tuner.yardstick import Yardstick, average, ratio
from ssd_runtime import Engine
from ssd_runtime.policy import Policy
from ssd_runtime.spec import Options
from ssd_tune.measure import Load, Sample, alternate, run_load
from ssd_tune.measure.interference import InterferenceMonitor
from ssd_tune.results.search_record import read_record
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.space import SearchSpace

_SCREENED = 3
_SCREEN_PASSES, _FINAL_PASSES = 4, 6


def run(arguments: argparse.Namespace) -> None:
    record = read_record(arguments.folder)
    won = record.evidence.contender("winner")
    if won is None:
        raise SystemExit("That search has no winner.")
    with reopen_search(record, arguments.folder, arguments.store) as lab:
        problem, deployment = lab.problem, lab.deployment_of(won)
        yardstick = lab.yardstick([deployment])
    # Where AR won throughout, the frozen file has no draft for the other modes.
    spec = problem.earlier.spec if won.draft else replace(deployment.spec, tiles=problem.earlier.tiles)
    folder, rows = lab.settings.cache_dir, []
    with Engine(
        spec, binding=deployment.binding, options=Options(cache_dir=folder and str(folder))
    ) as engine:

        def run_under(policy: Policy | None, candidate: Candidate, load: Load) -> Sample:
            engine.reconfigure(policy or Policy.always(candidate.strategy))
            watch = InterferenceMonitor(deployment.binding, deployment.gpus)
            return replace(run_load(engine, load), disturbance=watch.disturbance())

        def speed(candidate: Candidate, policy: Policy | None, passes: int) -> float:
            yardstick.run = lambda candidate, load: run_under(policy, candidate, load)
            return yardstick.speed(candidate, yardstick.time(candidate, passes))

        for concurrency in problem.prompts.concurrency:
            tuned = Candidate(deployment, won.policy.at(concurrency), concurrency)
            run_under(won.policy, tuned, problem.prompts.for_trial(concurrency, 2))  # fills the prefix cache
            runs = {"policy": (tuned, won.policy)}
            for mode in deployment.modes:
                timed: dict[Candidate, float] = {}
                while found := _next(
                    yardstick, deployment, concurrency, replace(problem.space, mode=(mode,)), timed
                ):
                    timed[found] = speed(found, None, _SCREEN_PASSES)
                runs[mode] = (max(timed, key=timed.__getitem__), None)
            speeds = alternate(
                {name: lambda _, each=each: speed(*each, _FINAL_PASSES) for name, each in runs.items()},
                arguments.rounds,
            )
            best = max(deployment.modes, key=lambda mode: average(speeds[mode]).value)
            cells = [f"{runs[name][0].strategy.label}: {average(speeds[name]).text()}" for name in runs]
            rows.append([concurrency, *cells, ratio(speeds["policy"], speeds[best]).text(3)])
    modes = [f"Best {mode.upper()}" if mode != "ar" else "AR" for mode in deployment.modes]
    print_table(["Concurrency", "Tuned policy, tok/s", *modes, "Policy over the best mode"], rows)
    print(f"On {deployment.name}. Each mode's best is the fastest of its {_SCREENED} best predictions.")
    print(yardstick.note())


def _next(
    yardstick: Yardstick,
    deployment: Deployment,
    concurrency: int,
    space: SearchSpace,
    timed: dict[Candidate, float],
) -> Candidate | None:
    """The best prediction at a draft length that has not been timed."""
    lengths, predictor = {each.strategy.lookahead for each in timed}, yardstick.predictor
    candidates = predictor.candidates(deployment, concurrency, space)
    candidates = [each for each in candidates if each.strategy.lookahead not in lengths]
    if len(timed) == _SCREENED or not candidates:
        return None
    speeds = predictor.predict(candidates)
    return max(speeds, key=speeds.__getitem__)
