"""What a search chooses among: sites, which need a load, and setups, which need only a reconfigure."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ssd_runtime.hardware.key import HardwareKey
from ssd_runtime.hardware.machine import Gpu
from ssd_runtime.placement import Binding, Placement
from ssd_runtime.policy import Mode, Strategy
from ssd_runtime.spec import EngineSpec, ModelSource
from ssd_tune.search.space import TileSet


@dataclass(frozen=True)
class PassCost:
    """A model's pass by the roofline: the slower of reading its weights and multiplying its rows."""

    stream_seconds: float
    row_seconds: float


@dataclass(frozen=True)
class Site:
    """The models on one placement. Two sites are the same if their names are."""

    name: str
    spec: EngineSpec = field(compare=False)
    binding: Binding = field(compare=False)
    target_cost: PassCost = field(compare=False)
    draft_cost: PassCost | None = field(compare=False)
    load_seconds: float = field(compare=False)
    """An estimate."""
    memory: Mapping[str, float] = field(compare=False, default_factory=dict)
    """The share that its engine takes of each memory that it uses."""
    gpus: tuple[Gpu, ...] = field(compare=False, default=())
    hardware: HardwareKey | None = field(compare=False, default=None)
    replicas: int = field(compare=False, default=1)
    plain_replicas: int = field(compare=False, default=1)
    """How many engines the machine holds without the draft."""

    @property
    def placement(self) -> Placement:
        return self.spec.placement

    @property
    def draft(self) -> str | None:
        return draft_label(self.spec.draft) if self.spec.draft else None

    @property
    def modes(self) -> tuple[Mode, ...]:
        if self.placement.draft_is_worker:
            return ("ar", "sd", "ssd")
        return ("ar", "sd") if self.draft else ("ar",)

    def has_target_of(self, other: "Site") -> bool:
        """Whether the two give the target the same devices."""
        return self.placement_for({"ar"}) == other.placement_for({"ar"})

    def placement_for(self, modes: set[Mode]) -> Placement:
        """Plain decoding leaves the draft's devices free."""
        return replace(self.placement, draft="none", draft_cores=0) if modes == {"ar"} else self.placement


@dataclass(frozen=True)
class Setup:
    site: Site
    strategy: Strategy
    concurrency: int
    tiles: TileSet = "tuned"

    @property
    def devices(self) -> int:
        return self.site.placement_for({self.strategy.mode}).devices

    @property
    def work(self) -> tuple[object, ...]:
        """Setups of one site and concurrency that agree in this do the same work in a round."""
        s = self.strategy
        return s.lookahead, s.branches, s.fallback, s.acceptance, s.saguaro_c, s.saguaro_top, self.tiles


def draft_label(source: ModelSource) -> str:
    return source.name + " (int8)" * source.int8
