"""The Optuna studies of a search: one for each concurrency, since their speeds do not compare."""

import json
import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.storages import BaseStorage
from pydantic import TypeAdapter

from ssd_runtime.errors import InputError
from ssd_tune.cache import digest_of
from ssd_tune.search.candidates import Candidate
from ssd_tune.search.space import SearchSpace
from ssd_tune.search.study.history import History, TrialResult
from ssd_tune.search.study.parameters import Sampler, distributions, in_space, parameters, setup_key

_RESULT = TypeAdapter(TrialResult)
_LISTED = "constraints"
"""optuna-dashboard reads constraints only from this system attribute, as a list."""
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


@dataclass(frozen=True)
class ScoredTrial:
    result: TrialResult
    value: float = 0.0
    excess: float = 0.0
    """By what share it is predicted to miss a limit."""

    @property
    def constraints(self) -> dict[str, float]:
        return {"failed": float(self.result.failure is not None), "limits": self.excess}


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
        named = {k: v for k, v in named.items() if k not in space.scheduling(1)}  # no trial depends on those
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
        self._search = secrets.token_hex(4)
        self._read: dict[tuple[int, int], tuple[str, TrialResult]] = {}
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

    def run(
        self, concurrency: int, sampler: Sampler, measure: Callable[[Candidate], ScoredTrial]
    ) -> list[str]:
        """Runs the study's next trial: a queued one, or else the sampler's. Optuna keeps its heartbeat.

        Returns a warning if a queued trial cannot run, which is then stored as pruned.
        """
        study, refusals = self._studies[concurrency], []
        self._check_hardware(study, self._hardware)  # two first searches may both have written theirs

        def objective(trial: optuna.Trial) -> float:
            try:
                candidate = sampler.suggest(trial, self._distributions[concurrency])
            except InputError as error:
                refusals.append(f"The queued trial {trial.number} was skipped: {error}")
                trial.set_user_attr("refused", str(error))
                raise optuna.TrialPruned from None
            trial.set_user_attr("setup", setup_key(candidate))
            scored = measure(candidate)
            trial.set_user_attr("observation", self._stored(scored))
            for name, value in scored.constraints.items():
                trial.set_constraint(name, value)
            trial.storage.set_trial_system_attr(trial._trial_id, _LISTED, [*scored.constraints.values()])
            return scored.value

        study.sampler = sampler
        with suppress(optuna.exceptions.UpdateFinishedTrialError):  # we stalled, and were taken for dead
            _run_one_trial(study, objective)
        self.read_history()
        return refusals

    def add(self, candidate: Candidate, scored: ScoredTrial) -> None:
        """Stores, as a finished trial, a measurement that the sampler did not ask for."""
        known = self._distributions[candidate.concurrency]
        values = in_space(parameters(candidate), known)
        trial = optuna.trial.create_trial(
            value=scored.value,
            params=values,
            distributions={name: known[name] for name in values},
            user_attrs={"observation": self._stored(scored)},
            system_attrs={_LISTED: [*scored.constraints.values()]},
            constraints=scored.constraints,
        )
        self._studies[candidate.concurrency].add_trial(trial)
        self.read_history()

    def _stored(self, scored: ScoredTrial) -> Any:
        return _RESULT.dump_python(replace(scored.result, search=self._search), mode="json")

    def read_history(self) -> None:
        """Updates `history` with the results of every machine and run, even of trials that never closed."""
        for concurrency, study in self._studies.items():
            for trial in study.get_trials(deepcopy=False):
                if (concurrency, trial.number) not in self._read and "observation" in trial.user_attrs:
                    result = _RESULT.validate_python(trial.user_attrs["observation"])
                    self._read[concurrency, trial.number] = str(trial.datetime_start), result
        by_start = sorted(self._read.values(), key=itemgetter(0))
        self.history = History(tuple(each for _, each in by_start if not each.was_interrupted))


def _run_one_trial(study: optuna.Study, objective: Callable[[optuna.Trial], float]) -> None:
    try:
        study.optimize(objective, n_trials=1)
    except (AssertionError, UnboundLocalError) as error:
        # Optuna's clean-up fails if an interrupt or the storage's error comes while it closes the trial.
        raise (error.__context__ or error) from None
