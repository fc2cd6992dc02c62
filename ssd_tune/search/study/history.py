"""The results of trials. Each is stored with its Optuna trial, for other machines and later runs."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import ConfigDict, with_config

from ssd_runtime.policy import Strategy
from ssd_tune.measure import Sample
from ssd_tune.measure.sample import Proposed
from ssd_tune.results.search_record import FailureKind
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.runner import RunFailed
from ssd_tune.search.space import TileSet

_STOPPED_BY_SIGNAL = re.compile(r"\(pid \d+\) died of signal (1|2|15)\b")  # SIGHUP, SIGINT and SIGTERM


@with_config(ConfigDict(extra="forbid"))  # a damaged name would otherwise leave its field at the default
@dataclass(frozen=True)
class TrialResult:
    """What one trial found. The fields' names are a stored format."""

    site: str
    """The deployment's name."""
    strategy: Strategy
    concurrency: int
    tiles: TileSet
    seconds: float
    """Since its search began."""
    predicted: float
    failure: FailureKind | None = None
    cause: str | None = None
    while_loading: bool = False
    """The failure is the deployment's, not this candidate's."""
    seconds_per_round: float = 0.0
    rounds: int = 0
    tokens: int = 0
    hit_rate: float = 0.0
    """The rate at which single requests' hits and copies would stall the batch as often as it stalled."""
    hit_and_miss_seconds: tuple[float, float] | None = None
    search: str = ""
    """Equal for the trials of one process, whose `seconds` compare."""
    prompts: tuple[int, ...] = ()
    """Their numbers in the workload."""
    disturbance: str | None = None
    whole: bool = False
    """It ran whole requests from an empty prefix cache."""
    predicted_seconds: float = 0.0
    """The cost model's seconds per round before this trial, at its hit rate."""
    replay_error: float | None = None
    """The logarithm of its speed by its own rounds and hits, over that by a replay of the same text."""
    proposed: Proposed | None = None
    """Only where proposals vary in size."""

    @classmethod
    def of(cls, candidate: Candidate, predicted: float = 0.0, seconds: float = 0.0) -> "TrialResult":
        name = candidate.deployment.name
        return cls(name, candidate.strategy, candidate.concurrency, candidate.tiles, seconds, predicted)

    def timed(self, sample: Sample) -> "TrialResult":
        if not sample.decode_rounds:
            raise RunFailed("invalid", "The trial decoded nothing that could be timed.")
        return replace(
            self,
            seconds_per_round=sample.seconds_per_round,
            rounds=sample.decode_rounds,
            tokens=sample.decode_tokens,
            hit_rate=(1 - sample.stalled) ** (1 / sample.concurrency),
            hit_and_miss_seconds=sample.hit_and_miss_seconds,
            disturbance=sample.disturbance,
            proposed=sample.proposed if self.strategy.varies else None,
        )

    def failed(self, error: RunFailed) -> "TrialResult":
        return replace(self, failure=error.kind, cause=str(error), while_loading=error.while_loading)

    def candidate(self, deployment: Deployment) -> Candidate:
        return Candidate(deployment, self.strategy, self.concurrency, self.tiles)

    @property
    def was_interrupted(self) -> bool:
        """Whether the first release stored an interrupt that reached a worker as this trial's failure.

        Workers ignore these signals, so no true failure has this cause. Only the text was stored.
        """
        return self.failure == "crashed" and _STOPPED_BY_SIGNAL.search(self.cause or "") is not None

    @property
    def steps(self) -> float:
        """The passes of the target that were timed."""
        return self.rounds / self.concurrency

    @property
    def ready(self) -> float:
        """The share of its rounds that did not wait for the draft. After a miss, n-grams need no wait."""
        return max(0.0, 1 - 1 / self.steps) if self.strategy.fallback == "ngram" else self.hit_rate

    @property
    def raw(self) -> float:
        """Tokens per second from this trial alone."""
        return self.concurrency * self.tokens / self.rounds / self.seconds_per_round


@dataclass(frozen=True)
class History:
    results: tuple[TrialResult, ...]
    """Oldest first."""

    def has_failed(self, candidate: Candidate) -> bool:
        """Tells whether a candidate that does the same work has failed, or the deployment has."""
        deployment = candidate.deployment
        own = (each for each in self.failures if each.site == deployment.name)
        return any(each.while_loading or each.candidate(deployment).work == candidate.work for each in own)

    def cannot_load(self, deployment: Deployment) -> bool:
        return any(each.while_loading and each.site == deployment.name for each in self.failures)

    @cached_property
    def failures(self) -> list[TrialResult]:
        return [each for each in self.results if each.failure]

    @property
    def last_cause(self) -> str | None:
        return next((each.cause for each in reversed(self.results) if each.cause), None)
