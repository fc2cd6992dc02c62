"""The machine, as a search sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ssd_runtime.errors import EngineError
from ssd_runtime.placement import Binding
from ssd_runtime.spec import EngineSpec, Options, Tiles
from ssd_runtime.speculation.trace import DraftTrace
from ssd_tune.measure import Load, Sample
from ssd_tune.results.search_record import FailureKind, TileGain, TimelineSpan
from ssd_tune.search.site import Setup, Site
from ssd_tune.search.space import TileSet


class RunFailed(EngineError):
    """One job crashed, hung or gave a result that cannot be trusted. The rig can go on."""

    def __init__(self, kind: FailureKind, cause: str, while_loading: bool = False) -> None:
        super().__init__(cause)
        self.kind: FailureKind = kind
        self.while_loading = while_loading


@dataclass(frozen=True)
class TileFindings:
    sets: Mapping[TileSet, Tiles] = field(default_factory=dict)
    """A set that is missing means the defaults."""
    gains: tuple[TileGain, ...] = ()
    nondeterministic_gain: float | None = None
    cached: bool = False


@dataclass(frozen=True)
class TileJob:
    spec: EngineSpec
    binding: Binding
    options: Options
    seconds: float
    target_rows: list[int]
    draft_rows: list[int]
    devices: dict[str, str]
    """What the target and the draft run on, for the cache's key."""
    passes_dir: str
    config_dir: str | None
    inherited: Tiles | None
    """From an earlier frozen file. They replace the pass."""


class Rig(Protocol):
    """Each job loads its site if it must, and raises RunFailed."""

    warnings: list[str]
    """What the reader of the results must know about how they were measured."""

    def now(self) -> float: ...

    def tune_tiles(self, site: Site, seconds: float) -> TileFindings:
        """Later jobs on this site may name these sets."""

    def load(self, site: Site) -> None: ...

    def holds(self, site: Site) -> bool:
        """Whether it is loaded now."""

    def run(self, setup: Setup, load: Load) -> Sample: ...

    def timeline(self, setup: Setup, load: Load) -> Sequence[TimelineSpan]: ...

    def trace(self, site: Site, load: Load, outputs: Sequence[Sequence[int]]) -> list[DraftTrace]:
        """How the site's draft ranks these answers to the load's prompts. Needs no target."""

    def margin(
        self, site: Site, load: Load, index: int, common: Sequence[int], rivals: Sequence[int]
    ) -> float:
        """The gap between two tokens' scores, after `common` in the answer to prompt `index`."""

    def fit_together(self, sites: Sequence[Site]) -> bool:
        """Whether all can stay loaded at once."""

    def close(self) -> None: ...
