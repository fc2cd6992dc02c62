"""What one trial found. It is stored with the Optuna trial, so other workers and later runs can use it."""

from dataclasses import dataclass

from ssd_runtime.policy import Strategy
from ssd_tune.search.record import FailureKind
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

    def setup(self, site: Site) -> Setup:
        return Setup(site, self.strategy, self.concurrency, self.tiles)

    @property
    def raw(self) -> float:
        """Tokens per second from this trial alone."""
        return self.concurrency * self.tokens / self.rounds / self.seconds_per_round
