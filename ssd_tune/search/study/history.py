"""The results of trials. Each is stored with its Optuna trial, for other machines and later runs."""

import re
from dataclasses import dataclass, replace

from pydantic import ConfigDict, with_config

from ssd_runtime.policy import Strategy
from ssd_tune.measure import Sample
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
    hit_and_miss_seconds: tuple[float, float] | None = None

    @classmethod
    def of(cls, candidate: Candidate, predicted: float = 0.0, seconds: float = 0.0) -> "TrialResult":
        name = candidate.deployment.name
        return cls(name, candidate.strategy, candidate.concurrency, candidate.tiles, seconds, predicted)

    def timed(self, sample: Sample) -> "TrialResult":
        if not sample.decode_rounds:
            raise RunFailed("invalid", "The trial decoded nothing that could be timed.")
        # A lone request's first round waits for the draft, as a miss does.
        lookups = sample.rounds if sample.concurrency == 1 else sample.cache_lookups
        return replace(
            self,
            seconds_per_round=sample.seconds_per_round,
            rounds=sample.decode_rounds,
            tokens=sample.decode_tokens,
            hit_rate=sample.cache_hits / max(1, lookups),
            hit_and_miss_seconds=sample.hit_and_miss_seconds,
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
    def raw(self) -> float:
        """Tokens per second from this trial alone."""
        return self.concurrency * self.tokens / self.rounds / self.seconds_per_round


@dataclass(frozen=True)
class History:
    results: tuple[TrialResult, ...]
    """Oldest first."""

    def on(self, deployment: Deployment, concurrency: int) -> list[TrialResult]:
        key = deployment.name, concurrency
        return [each for each in self.results if (each.site, each.concurrency) == key]

    def has_failed(self, candidate: Candidate) -> bool:
        earlier = self.on(candidate.deployment, candidate.concurrency)
        return any(each.failure and each.candidate(candidate.deployment) == candidate for each in earlier)

    def cannot_load(self, deployment: Deployment) -> bool:
        return any(each.while_loading and each.site == deployment.name for each in self.results)

    @property
    def last_cause(self) -> str | None:
        return next((each.cause for each in reversed(self.results) if each.cause), None)
