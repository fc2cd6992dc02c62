"""Optuna as it comes, on a simulated machine: what the search is compared with."""

import random
from collections import defaultdict
from statistics import fmean

import optuna

from ssd_runtime.errors import InputError
from ssd_runtime.policy import Strategy
from ssd_tune.measure import Load
from ssd_tune.search.candidates import Candidate
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.space import APPLIES
from tests.support.simulation import SimulatedRunner

Picks = list[tuple[float, Candidate]]
PLAIN = {"Random": optuna.samplers.RandomSampler, "TPE": optuna.samplers.TPESampler}


def black_box(
    problem: Problem,
    runner: SimulatedRunner,
    method: str,
    seconds: float,
    trial_prompts: int,
    trial_tokens: int,
) -> Picks:
    """Returns the pick after each trial, all on default tiles.

    A trial's value is its own tokens per second on prompts drawn anew. The pick has the best mean, which is
    shrunk as if by one more trial of middling speed, so that one lucky trial does not take the lead.
    """
    study = optuna.create_study(sampler=PLAIN[method](seed=runner.seed), direction="maximize")
    prompts, draw = [*problem.prompts.search, *problem.prompts.held_out], random.Random(runner.seed)
    speeds: dict[Candidate, list[float]] = defaultdict(list)
    values, picks = [], Picks()
    while runner.now() < seconds:
        trial = study.ask()
        try:
            candidate = _suggest(problem, trial)
        except InputError:  # such as lookup under SSD, which costs no time
            study.tell(trial, 0.0)
            continue
        values.append(
            runner.run(candidate, Load(draw.sample(prompts, trial_prompts), trial_tokens)).tokens_per_second
        )
        study.tell(trial, values[-1])
        speeds[candidate].append(values[-1])
        middling = fmean(values)
        picks.append((runner.now(), max(speeds, key=lambda each: fmean([*speeds[each], middling]))))
    return picks


def _suggest(problem: Problem, trial: optuna.Trial) -> Candidate:
    """Numbers are suggested by their place in order, so that TPE knows which are neighbours."""
    point: dict[str, object] = {}
    for name, applies in APPLIES.items():
        if applies(point):
            values = sorted(getattr(problem.space, name))
            is_named = isinstance(values[0], str)
            point[name] = (
                trial.suggest_categorical(name, values)
                if is_named
                else values[trial.suggest_int(name, 0, len(values) - 1)]
            )
    strategy = problem.space.strategy(point, Strategy.geometric_a, Strategy.geometric_r)
    able = {each.name: each for each in problem.deployments if strategy.mode in each.modes}
    name = trial.suggest_categorical(
        "placement for ssd" if strategy.mode == "ssd" else "placement", list(able)
    )
    return Candidate(able[name], strategy, 1, "default")
