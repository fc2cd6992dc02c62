"""Three ways to spend the same seconds on the same space. Each returns its pick after every trial."""

import tempfile
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

import optuna

from benchmarks.tuner.lab import Lab
from ssd_tune.cache import PassCache
from ssd_tune.search import budget as shares
from ssd_tune.search.budget import Budget
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.passes.confirm.ranking import rank_by_trials
from ssd_tune.search.passes.optimize import PlacementSearch
from ssd_tune.search.passes.predict.geometric import ASSUMED_A, ASSUMED_R
from ssd_tune.search.progress import Progress
from ssd_tune.search.resources import Resources
from ssd_tune.search.study.studies import Studies, suggest_point

Picks = list[tuple[float, Candidate]]


def ours(lab: Lab, seconds: float, seed: int, cached_trace: bool) -> Picks:
    """The search up to its confirm pass. It pays for any trace that it has to make."""
    problem, runner, picks = lab.problem, lab.runner, Picks()
    budget = Budget(seconds / (1 - shares.CONFIRM), runner.now)
    budget.end = runner.now() + budget.seconds  # nothing is frozen

    def pick() -> None:
        if winner := rank_by_trials(problem, search.result()).roles.get("winner"):
            picks.append((budget.elapsed, winner.candidates[0]))

    class Picking(Progress):
        def add_trial(self, candidate: Candidate, speed: float) -> None:
            pick()

    storage, names = optuna.storages.InMemoryStorage(), [each.name for each in problem.deployments]
    studies = Studies(storage, {}, {"any": "this"}, problem.space, names, problem.prompts.concurrency)
    with tempfile.TemporaryDirectory() as empty:
        cache = PassCache(lab.settings.cache_dir if cached_trace else empty)
        resources = Resources(runner, studies, budget, Picking(budget), cache)
        search = PlacementSearch(replace(problem, seed=seed), resources)
        search.run()
    last = picks.pop()[0]  # the leaders are ranked again once the last trial is in
    pick()
    return [*picks[:-1], (last, picks[-1][1])]


def black_box(lab: Lab, seconds: float, sampler: optuna.samplers.BaseSampler, tokens: int) -> Picks:
    """Optuna as it comes: a trial's value is its own tokens per second, and the best value is the pick."""
    runner, prompts, picks = lab.runner, lab.problem.prompts, Picks()
    study, start = optuna.create_study(sampler=sampler, direction="maximize"), runner.now()
    speeds: dict[Candidate, list[float]] = defaultdict(list)
    warm: set[Deployment] = set()
    while runner.now() - start < seconds:
        trial = study.ask()
        candidate = _suggest(lab, trial)
        load = prompts.for_trial(candidate.concurrency, tokens, cold=candidate.deployment not in warm)
        warm.add(candidate.deployment)
        speeds[candidate].append(runner.run(candidate, load).tokens_per_second)
        study.tell(trial, speeds[candidate][-1])
        picks.append((runner.now() - start, max(speeds, key=lambda each: fmean(speeds[each]))))
    return picks


def _suggest(lab: Lab, trial: optuna.Trial) -> Candidate:
    space = lab.problem.space
    strategy = space.strategy(suggest_point(trial, space), ASSUMED_A, ASSUMED_R)
    able = {
        deployment.name: deployment
        for deployment in lab.problem.deployments
        if strategy.mode in deployment.modes
    }
    name = trial.suggest_categorical(
        "placement for ssd" if strategy.mode == "ssd" else "placement", list(able)
    )
    return Candidate(able[name], strategy, lab.problem.prompts.concurrency[0], space.tiles[0])
