"""The jobs that a search runs on a machine. `worker/` does them for real, and the tests simulate them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from ssd_runtime.errors import EngineError
from ssd_runtime.spec import Tiles
from ssd_runtime.speculation.trace import DraftTrace
from ssd_runtime.timeline import Span
from ssd_tune.measure import Load, Sample
from ssd_tune.measure.equality import Difference
from ssd_tune.measure.quality import Quality, Texts
from ssd_tune.results.search_record import FailureKind, TileGain
from ssd_tune.search.candidates import Candidate, CandidateConfig, Deployment
from ssd_tune.search.space import TileSet


class RunFailed(EngineError):
    """One job crashed, hung or gave a result that cannot be trusted. The runner can go on."""

    def __init__(self, kind: FailureKind, cause: str, while_loading: bool = False) -> None:
        super().__init__(cause)
        self.kind: FailureKind = kind
        self.while_loading = while_loading


@dataclass(frozen=True)
class TileJob:
    seconds: float
    target_rows: list[int]
    draft_rows: list[int]
    devices: dict[str, str]
    """What the target and the draft run on, for the cache's key."""
    inherited: Tiles | None
    """An earlier frozen file's tiles, which replace the tuning."""


@dataclass(frozen=True)
class TunedTiles:
    sets: Mapping[TileSet, Tiles] = field(default_factory=dict)
    gains: tuple[TileGain, ...] = ()
    nondeterministic_gain: float | None = None
    cached: bool = False

    def named(self, name: TileSet) -> Tiles:
        """Returns the tile set of this name, or the back end's defaults if it was not tuned."""
        return self.sets.get(name, Tiles())

    def with_draft(self, other: "TunedTiles") -> "TunedTiles":
        """Returns these tiles of the target's, with the draft's from another job."""
        sets = {name: replace(tiles, draft=other.named(name).draft) for name, tiles in self.sets.items()}
        return replace(self, sets=sets, gains=self.gains + other.gains)


class TrialRunner(Protocol):
    """Runs jobs. Each loads its deployment if it must, and raises RunFailed."""

    warnings: list[str]
    """What the reader of the results must know about how they were measured."""

    def now(self) -> float: ...

    def tune_tiles(self, deployment: Deployment, job: TileJob) -> TunedTiles:
        """Tunes the deployment's tiles. Its candidates may then name these sets."""

    def load(self, deployment: Deployment) -> None: ...

    def is_loaded(self, deployment: Deployment) -> bool: ...

    def run(self, candidate: Candidate, load: Load) -> Sample: ...

    def serve(self, config: CandidateConfig, load: Load) -> Sample:
        """As `run`, under a whole policy with its own `max_batch` and budget of tokens."""

    def timeline(self, candidate: Candidate, load: Load) -> Sequence[Span]: ...

    def trace(self, deployment: Deployment, load: Load, answers: Sequence[Sequence[int]]) -> list[DraftTrace]:
        """Returns how the draft ranks these answers to the load's prompts. Needs no target."""

    def score_gap(self, candidate: Candidate, load: Load, difference: Difference) -> float:
        """Returns the gap between the target's scores for the two tokens at which two outputs part."""

    def quality(self, deployment: Deployment, prompts: Texts, answers: Texts, seconds: float) -> Quality:
        """Unloads every engine, and compares the target with its floats in about `seconds`."""

    def fit_together(self, deployments: Sequence[Deployment]) -> bool:
        """Tells whether all can stay loaded at once."""

    def close(self) -> None: ...
