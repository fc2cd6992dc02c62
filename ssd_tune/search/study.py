"""The Optuna studies of a search: one for each concurrency, since their speeds do not compare."""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.storages import BaseStorage
from optuna.trial import TrialState
from pydantic import TypeAdapter

from ssd_runtime.errors import InputError
from ssd_tune.cache import digest_of
from ssd_tune.search.observation import Observation
from ssd_tune.search.site import Setup
from ssd_tune.search.space import APPLIES, SearchSpace, point_of

_OBSERVATION = TypeAdapter(Observation)


@contextmanager
def quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def plain(value: Any) -> Any:
    """A value as Optuna can store it."""
    return str(list(value)) if isinstance(value, tuple) else value


def parameters(setup: Setup) -> dict[str, Any]:
    return {name: plain(value) for name, value in point_of(setup.strategy).items()} | {"tiles": setup.tiles}


def distributions(space: SearchSpace) -> dict[str, BaseDistribution]:
    def distribution(values: Sequence[Any]) -> BaseDistribution:
        if all(type(each) is int for each in values) and max(values) - min(values) == len(values) - 1:
            return IntDistribution(min(values), max(values))
        return CategoricalDistribution([plain(each) for each in values])

    return {name: distribution(getattr(space, name)) for name in (*APPLIES, "tiles")}


def suggest(trial: optuna.Trial, name: str, distribution: BaseDistribution) -> Any:
    if isinstance(distribution, IntDistribution):
        return trial.suggest_int(name, distribution.low, distribution.high)
    return trial.suggest_categorical(name, getattr(distribution, "choices"))  # noqa: B009


class Studies:
    def __init__(
        self,
        storage: BaseStorage,
        question: Mapping[str, Any],
        hardware: Mapping[str, Any],
        space: SearchSpace,
        sites: Sequence[str],
        concurrencies: Sequence[int],
        shared: bool = False,
    ) -> None:
        """A trial's result depends on `question` and on `hardware`, which holds each placement's key.

        A local journal starts new studies for other hardware. A `shared` one refuses it, as its other
        workers count on this one's trials.
        """
        name = digest_of([question, space, None if shared else hardware])[:12]
        ours = {"hardware": json.loads(json.dumps(hardware)), "placements": list(sites)}
        self._studies: dict[int, optuna.Study] = {}
        self._distributions: dict[int, dict[str, BaseDistribution]] = {}
        for level in concurrencies:
            study = optuna.create_study(
                storage=storage,
                study_name=f"ssd-tune-{name}-concurrency-{level}",
                direction="maximize",
                load_if_exists=True,
            )
            if "search" not in study.user_attrs:
                study.set_user_attr("search", ours)
                study.set_metric_names(["tokens per second"])
            self._studies[level] = study
            self._check_hardware(study, ours["hardware"])
            placements = CategoricalDistribution(study.user_attrs["search"]["placements"])
            self._distributions[level] = distributions(space) | {"placement": placements}
        self._hardware = ours["hardware"]

    @staticmethod
    def _check_hardware(study: optuna.Study, ours: Any) -> None:
        theirs = study.user_attrs["search"]["hardware"]
        common = [(ours[name], theirs[name]) for name in ours if name in theirs]
        common = common or [(next(iter(ours.values())), next(iter(theirs.values())))]
        for here, there in (pair for pair in common if pair[0] != pair[1]):
            raise InputError(
                f"This machine's hardware key differs from that of the shared search: {here} here, and "
                f"{there} there. Use a matching machine, another database, or no storage=.",
                "storage",
            )

    def run(self, setup: Setup, measure: Callable[[], tuple[Observation, float]]) -> Observation:
        """One trial. Optuna keeps its heartbeat, and first fails those of workers that have none."""
        study, known = self._studies[setup.concurrency], self._distributions[setup.concurrency]
        self._check_hardware(study, self._hardware)  # two first workers may both have written theirs
        values = parameters(setup)
        if setup.site.name in study.user_attrs["search"]["placements"]:
            values["placement"] = setup.site.name
        found = []

        def objective(trial: optuna.Trial) -> float:
            for name in values:
                suggest(trial, name, known[name])
            trial.set_user_attr("setup", _key(setup))
            observation, speed = measure()
            trial.set_user_attr("observation", _OBSERVATION.dump_python(observation, mode="json"))
            trial.set_constraint("failed", float(observation.failure is not None))  # TPE ignores FAIL
            found.append(observation)
            return speed

        study.sampler = optuna.samplers.PartialFixedSampler(values, optuna.samplers.RandomSampler())
        try:
            study.optimize(objective, n_trials=1)
        except optuna.exceptions.UpdateFinishedTrialError:  # we stalled, and were taken for dead
            return found[0] if found else measure()[0]
        return found[0]

    def observations(self) -> list[Observation]:
        """Of every worker and every earlier run, even if it was stopped before it could close its trial."""
        trials = [
            trial
            for study in self._studies.values()
            for trial in study.get_trials(deepcopy=False)
            if "observation" in trial.user_attrs
        ]
        trials.sort(key=lambda trial: str(trial.datetime_start))
        return [_OBSERVATION.validate_python(trial.user_attrs["observation"]) for trial in trials]

    def is_running(self, concurrency: int) -> Callable[[Setup], bool]:
        """Tells the setups that live workers are timing now. A dead worker's are free again."""
        study = self._studies[concurrency]
        optuna.storages.fail_stale_trials(study)
        running = study.get_trials(deepcopy=False, states=[TrialState.RUNNING])
        keys = {trial.user_attrs.get("setup") for trial in running}
        return lambda setup: bool(keys) and _key(setup) in keys

    def importances(self) -> dict[str, float]:
        """At the lowest concurrency."""
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # of rarely tried values
                found = optuna.importance.get_param_importances(self._studies[min(self._studies)])
        except (ValueError, ZeroDivisionError):  # too few trials
            return {}
        return {name: float(share) for name, share in found.items() if share > 0}


def _key(setup: Setup) -> str:
    return json.dumps([setup.site.name, parameters(setup)])
