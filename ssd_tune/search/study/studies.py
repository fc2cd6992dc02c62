"""The Optuna studies of a search: one for each concurrency, since their speeds do not compare."""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.storages import BaseStorage
from optuna.trial import TrialState
from pydantic import TypeAdapter

from ssd_runtime.errors import InputError
from ssd_tune.cache import digest_of
from ssd_tune.search.candidates import Candidate
from ssd_tune.search.space import APPLIES, Point, SearchSpace, point_of
from ssd_tune.search.study.history import History, TrialResult

_RESULT = TypeAdapter(TrialResult)
_ALWAYS_IN_NAME = {
    *("mode", "draft_length", "fan_out", "fan_out_budget", "sharpness", "geometric_a", "geometric_r"),
    *("fallback", "acceptance", "saguaro_c", "saguaro_top", "int8_draft", "draft_placement", "ranks"),
    "tiles",
}
"""Any other dimension counts in a study's name only if it is set, so that adding one renames no study."""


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


def storable(value: Any) -> Any:
    """Returns a fan-out list as text, since Optuna stores only scalars."""
    return str(list(value)) if isinstance(value, tuple) else value


def parameters(candidate: Candidate) -> dict[str, Any]:
    point = {name: storable(value) for name, value in point_of(candidate.strategy).items()}
    return point | {"tiles": candidate.tiles}


def distributions(space: SearchSpace) -> dict[str, BaseDistribution]:
    def distribution(values: Sequence[Any]) -> BaseDistribution:
        if all(type(each) is int for each in values) and max(values) - min(values) == len(values) - 1:
            return IntDistribution(min(values), max(values))
        return CategoricalDistribution([storable(each) for each in values])

    return {name: distribution(getattr(space, name)) for name in (*APPLIES, "tiles")}


def suggest_point(trial: optuna.Trial, space: SearchSpace) -> Point:
    """Lets the trial's sampler choose a value for each dimension that applies."""
    point: dict[str, Any] = {}
    known = distributions(space)
    for name, applies in APPLIES.items():
        if applies(point):
            chosen = suggest(trial, name, known[name])
            point[name] = next(value for value in getattr(space, name) if storable(value) == chosen)
    return point


def suggest(trial: optuna.Trial, name: str, distribution: BaseDistribution) -> Any:
    if isinstance(distribution, IntDistribution):
        return trial.suggest_int(name, distribution.low, distribution.high)
    return trial.suggest_categorical(name, getattr(distribution, "choices"))  # noqa: B009


class Studies:
    def __init__(
        self,
        storage: BaseStorage,
        study_key: Mapping[str, Any],
        hardware: Mapping[str, Any],
        space: SearchSpace,
        deployments: Sequence[str],
        concurrencies: Sequence[int],
        shared: bool = False,
    ) -> None:
        """Opens or creates the studies for this key, space and hardware (each placement's hardware key).

        A local journal starts new studies for other hardware. A `shared` one refuses it, as the other
        machines count on this one's trials.
        """
        named = {k: v for k, v in vars(space).items() if k in _ALWAYS_IN_NAME or v != getattr(SearchSpace, k)}
        name = digest_of([study_key, named, None if shared else hardware])[:12]
        ours = {"hardware": json.loads(json.dumps(hardware)), "placements": list(deployments)}
        self._studies: dict[int, optuna.Study] = {}
        self._distributions: dict[int, dict[str, BaseDistribution]] = {}
        for concurrency in concurrencies:
            study = optuna.create_study(
                storage=storage,
                study_name=f"ssd-tune-{name}-concurrency-{concurrency}",
                direction="maximize",
                load_if_exists=True,
            )
            if "search" not in study.user_attrs:
                study.set_user_attr("search", ours)
                study.set_metric_names(["tokens per second"])
            self._studies[concurrency] = study
            self._check_hardware(study, ours["hardware"])
            placements = CategoricalDistribution(study.user_attrs["search"]["placements"])
            self._distributions[concurrency] = distributions(space) | {"placement": placements}
        self._hardware = ours["hardware"]
        self.read_history()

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

    def run(self, candidate: Candidate, measure: Callable[[], tuple[TrialResult, float]]) -> TrialResult:
        """Stores `measure`'s result and speed as one trial. Optuna keeps its heartbeat meanwhile."""
        study, known = self._studies[candidate.concurrency], self._distributions[candidate.concurrency]
        self._check_hardware(study, self._hardware)  # two first searches may both have written theirs
        values = parameters(candidate)
        if candidate.deployment.name in study.user_attrs["search"]["placements"]:
            values["placement"] = candidate.deployment.name
        found = []

        def objective(trial: optuna.Trial) -> float:
            for name in values:
                suggest(trial, name, known[name])
            trial.set_user_attr("setup", _key(candidate))
            result, speed = measure()
            trial.set_user_attr("observation", _RESULT.dump_python(result, mode="json"))
            trial.set_constraint("failed", float(result.failure is not None))  # TPE ignores FAIL
            found.append(result)
            return speed

        study.sampler = optuna.samplers.PartialFixedSampler(values, optuna.samplers.RandomSampler())
        with suppress(optuna.exceptions.UpdateFinishedTrialError):  # we stalled, and were taken for dead
            _run_one_trial(study, objective)
        self.read_history()
        return found[0] if found else measure()[0]

    def read_history(self) -> None:
        """Updates `history` with the results of every machine and run, even of trials that never closed."""
        trials = [
            trial
            for study in self._studies.values()
            for trial in study.get_trials(deepcopy=False)
            if "observation" in trial.user_attrs
        ]
        trials.sort(key=lambda trial: str(trial.datetime_start))
        stored = [_RESULT.validate_python(trial.user_attrs["observation"]) for trial in trials]
        self.history = History(tuple(each for each in stored if not each.was_interrupted))

    def is_running(self, concurrency: int) -> Callable[[Candidate], bool]:
        """Returns a test for the candidates that other live searches are timing now."""
        study = self._studies[concurrency]
        optuna.storages.fail_stale_trials(study)
        running = study.get_trials(deepcopy=False, states=[TrialState.RUNNING])
        keys = {trial.user_attrs.get("setup") for trial in running}
        return lambda candidate: bool(keys) and _key(candidate) in keys

    def importances(self) -> dict[str, float]:
        """Returns Optuna's importance of each dimension, at the lowest concurrency."""
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # of rarely tried values
                found = optuna.importance.get_param_importances(self._studies[min(self._studies)])
        except (ValueError, ZeroDivisionError):  # too few trials
            return {}
        return {name: float(share) for name, share in found.items() if share > 0}


def _run_one_trial(study: optuna.Study, objective: Callable[[optuna.Trial], float]) -> None:
    try:
        study.optimize(objective, n_trials=1)
    except (AssertionError, UnboundLocalError) as error:
        # Optuna's clean-up fails if an interrupt or the storage's error comes while it closes the trial.
        raise (error.__context__ or error) from None


def _key(candidate: Candidate) -> str:
    return json.dumps([candidate.deployment.name, parameters(candidate)])
