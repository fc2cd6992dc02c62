"""Turns candidates into Optuna's parameters, and a trial's parameters into a candidate."""

import json
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from ssd_runtime.errors import InputError
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.space import APPLIES, SearchSpace, point_of
from ssd_tune.search.thinning import Point

Distributions = Mapping[str, BaseDistribution]


def storable(value: Any) -> Any:
    """Returns a fan-out list as text, since Optuna stores only scalars."""
    return str(list(value)) if isinstance(value, tuple) else value


def parameters(candidate: Candidate) -> dict[str, Any]:
    point = {name: storable(value) for name, value in point_of(candidate.strategy).items()}
    return point | {"tiles": candidate.tiles, "placement": candidate.deployment.name}


def setup_key(candidate: Candidate) -> str:
    return json.dumps(parameters(candidate))


def distributions(space: SearchSpace) -> dict[str, BaseDistribution]:
    def distribution(values: Sequence[Any]) -> BaseDistribution:
        if all(type(each) is int for each in values) and max(values) - min(values) == len(values) - 1:
            return IntDistribution(min(values), max(values))
        return CategoricalDistribution([storable(each) for each in values])

    return {name: distribution(getattr(space, name)) for name in (*APPLIES, "tiles")}


def in_space(values: Mapping[str, Any], known: Distributions) -> dict[str, Any]:
    """Leaves out the values that a baseline has outside the space: a study's choices cannot change."""
    return {name: value for name, value in values.items() if value in _choices(known[name])}


def suggest(trial: optuna.Trial, name: str, distribution: BaseDistribution) -> Any:
    if isinstance(distribution, IntDistribution):
        return trial.suggest_int(name, distribution.low, distribution.high)
    return trial.suggest_categorical(name, _choices(distribution))


def suggest_point(trial: optuna.Trial, space: SearchSpace, outside: Point | None = None) -> Point:
    """Lets the trial's sampler choose a value for each dimension that applies and is not in `outside`."""
    point: dict[str, Any] = {}
    known = distributions(space)
    for name, applies in APPLIES.items():
        if applies(point) and outside and name in outside:
            point[name] = outside[name]
        elif applies(point):
            chosen = suggest(trial, name, known[name])
            point[name] = next((each for each in getattr(space, name) if storable(each) == chosen), chosen)
    return point


def _choices(distribution: BaseDistribution) -> Sequence[Any]:
    if isinstance(distribution, IntDistribution):
        return range(distribution.low, distribution.high + 1)
    return list(getattr(distribution, "choices"))  # noqa: B009


class Sampler(optuna.samplers.BaseSampler):
    """Proposes a whole candidate for each trial, and answers each parameter from it."""

    def __init__(self, space: SearchSpace, deployments: Sequence[Deployment]) -> None:
        self._space, self._deployments = space, {each.name: each for each in deployments}

    @abstractmethod
    def propose(self, running: Collection[str]) -> Candidate:
        """Returns the next candidate. `running` has the `setup_key` of those that others are timing."""

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        running = study.get_trials(deepcopy=False, states=[TrialState.RUNNING])
        self._proposal = self.propose({each.user_attrs.get("setup", "") for each in running})
        self._values = parameters(self._proposal)
        self._queued = trial.system_attrs.get("fixed_params", {})

    def infer_relative_search_space(self, *_: Any) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(self, *_: Any) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._values.get(param_name, _choices(param_distribution)[0])

    def suggest(self, trial: optuna.Trial, known: Distributions) -> Candidate:
        """Returns the candidate that the trial's parameters name: the proposal, or one a user queued."""
        for name, value in self._queued.items():
            if name not in known or value not in _choices(known[name]):
                raise InputError(f"{name}={value!r} is not in the search space.")
        proposal, inside = self._proposal, in_space(self._values, known)
        proposed = point_of(proposal.strategy)
        point = suggest_point(trial, self._space, {k: v for k, v in proposed.items() if k not in inside})
        tiles, placement = (
            suggest(trial, name, known[name]) if name in inside else self._values[name]
            for name in ("tiles", "placement")
        )
        fitted = proposal.strategy.geometric_a, proposal.strategy.geometric_r
        strategy = proposal.strategy if point == proposed else self._space.strategy(point, *fitted)
        deployment = self._deployments.get(placement, proposal.deployment)
        return replace(proposal, deployment=deployment, strategy=strategy, tiles=tiles)
