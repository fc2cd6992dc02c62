"""What one trial found. It is stored with the Optuna trial, so other workers and later runs can use it."""

from dataclasses import dataclass, replace

from ssd_runtime.policy import Strategy
from ssd_tune.measure import Sample
from ssd_tune.results.search_record import FailureKind
from ssd_tune.search.rig import RunFailed
from ssd_tune.search.site import Setup, Site
from ssd_tune.search.space import TileSet


@dataclass(frozen=True)
class Observation:
    site: str
    strategy: Strategy
    concurrency: int
    tiles: TileSet
    seconds: float
    """Since its search began."""
    predicted: float
    failure: FailureKind | None = None
    cause: str | None = None
    while_loading: bool = False
    """The failure is the site's, not this setup's."""
    seconds_per_round: float = 0.0
    rounds: int = 0
    tokens: int = 0
    hit_rate: float = 0.0
    hit_and_miss_seconds: tuple[float, float] | None = None

    @classmethod
    def of(cls, setup: Setup, predicted: float = 0.0) -> "Observation":
        return cls(setup.site.name, setup.strategy, setup.concurrency, setup.tiles, 0, predicted)

    def timed(self, sample: Sample) -> "Observation":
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

    def setup(self, site: Site) -> Setup:
        return Setup(site, self.strategy, self.concurrency, self.tiles)

    @property
    def raw(self) -> float:
        """Tokens per second from this trial alone."""
        return self.concurrency * self.tokens / self.rounds / self.seconds_per_round
