"""Three ways to spend the same seconds on the same space. Each returns its pick after every trial."""

import tempfile
from collections import defaultdict
from statistics import fmean

import optuna

from benchmarks.tuner.lab import Lab
from ssd_tune.cache import PassCache
from ssd_tune.search import budget as shares
from ssd_tune.search.budget import Budget
from ssd_tune.search.finalists import Finalists
from ssd_tune.search.predictor import Predictor
from ssd_tune.search.site import Setup, Site
from ssd_tune.search.space import APPLIES
from ssd_tune.search.study import Studies, distributions, plain, suggest
from ssd_tune.search.tour import Tour
from ssd_tune.search.trace import ASSUMED_A, ASSUMED_R
from ssd_tune.search.trace_pass import TracePass
from ssd_tune.search.trials import Trials

Picks = list[tuple[float, Setup]]


def ours(lab: Lab, seconds: float, seed: int, cached_trace: bool) -> Picks:
    """The search up to its confirm pass. It pays for any trace that it has to make."""
    problem, rig, picks = lab.problem, lab.rig, Picks()
    budget = Budget(seconds / (1 - shares.CONFIRM), rig.now)
    budget.end = rig.now() + budget.seconds  # nothing is frozen

    def pick(*_: object) -> None:
        if winner := Finalists.of(tour.so_far(), tour.space, tour.merit).judge.winner():
            picks.append((budget.elapsed, winner.setups[0]))

    storage, names = optuna.storages.InMemoryStorage(), [site.name for site in problem.sites]
    studies = Studies(storage, {}, {"any": "this"}, problem.space, names, problem.prompts.concurrency)
    trials = Trials(rig, studies, Predictor(problem.prompts.temperature), problem.prompts, budget, pick)
    with tempfile.TemporaryDirectory() as empty:
        cache = PassCache.in_cache_dir(problem.settings.cache_dir if cached_trace else empty)
        tracing = TracePass(rig, problem.prompts, cache, problem.trace_keys, shares.TRACE * budget.seconds)
        tour = Tour(trials, problem.sites, problem.space, problem.settings.objective, budget, tracing, seed)
        tour.run()
    last = picks.pop()[0]  # its run-off is judged once the last trial is in
    pick()
    return [*picks[:-1], (last, picks[-1][1])]


def black_box(lab: Lab, seconds: float, sampler: optuna.samplers.BaseSampler, tokens: int) -> Picks:
    """Optuna as it comes: a trial's value is its own tokens per second, and the best value is the pick."""
    rig, prompts, picks = lab.rig, lab.problem.prompts, Picks()
    study, start = optuna.create_study(sampler=sampler, direction="maximize"), rig.now()
    speeds: dict[Setup, list[float]] = defaultdict(list)
    warm: set[Site] = set()
    while rig.now() - start < seconds:
        trial = study.ask()
        setup = _suggest(lab, trial)
        load = prompts.for_trial(setup.concurrency, tokens, cold=setup.site not in warm)
        warm.add(setup.site)
        speeds[setup].append(rig.run(setup, load).tokens_per_second)
        study.tell(trial, speeds[setup][-1])
        picks.append((rig.now() - start, max(speeds, key=lambda each: fmean(speeds[each]))))
    return picks


def _suggest(lab: Lab, trial: optuna.Trial) -> Setup:
    space, point = lab.problem.space, dict[str, object]()
    known = distributions(space)
    for name, applies in APPLIES.items():
        if applies(point):
            chosen = suggest(trial, name, known[name])
            point[name] = next(value for value in getattr(space, name) if plain(value) == chosen)
    strategy = space.strategy(point, ASSUMED_A, ASSUMED_R)
    able = {site.name: site for site in lab.problem.sites if strategy.mode in site.modes}
    name = trial.suggest_categorical("placement" + " for ssd" * (strategy.mode == "ssd"), list(able))
    return Setup(able[name], strategy, lab.problem.prompts.concurrency[0], space.tiles[0])
