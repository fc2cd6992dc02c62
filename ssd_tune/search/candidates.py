"""What a search chooses among: deployments, which need a load, and candidates and configs, which do not."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

from ssd_runtime.hardware.key import HardwareKey
from ssd_runtime.hardware.machine import Gpu
from ssd_runtime.placement import Binding, Placement
from ssd_runtime.policy import MAX_TREE_NODES, MODES, Mode, Policy, PolicyEntry, Strategy
from ssd_runtime.spec import SELF_DRAFT, Capacity, EngineSpec
from ssd_runtime.steps.sizes import bucket
from ssd_tune.plan.roofline import ModelTimer
from ssd_tune.results.evidence import INT8_SUFFIX
from ssd_tune.search.space import TileSet, work_of

_MANY_ROWS = 4096
Work = tuple[object, ...]
HAND_SET = Strategy("ssd", draft_length=7, fan_out="uniform", fan_out_budget=3 * (7 + 1))
"""The SSD authors' setting: K=7, with F=3 guesses at each position."""


@dataclass(frozen=True)
class ForwardCost:
    """A model's pass by the roofline: the slower of reading its weights and multiplying its rows."""

    stream_seconds: float
    row_seconds: float
    unread: float = 0.0
    """The time to read the experts that one row leaves out, over `stream_seconds`."""
    idle: float = 0.0
    """The share of a layer's experts that those are."""

    @classmethod
    def of(cls, timer: ModelTimer) -> "ForwardCost":
        one, shapes = timer.seconds(1), timer.shapes
        unread = (shapes.bytes_read(math.inf) - shapes.bytes_read(1)) / timer.device.bandwidth
        idle = (1 - each.products / each.weights for each in shapes.linear_calls)
        return cls(one, timer.seconds(_MANY_ROWS) / _MANY_ROWS, unread / one, max(idle))


@dataclass(frozen=True)
class Deployment:
    """The target and one draft on one placement. Two deployments are equal if their names are."""

    name: str
    spec: EngineSpec = field(compare=False)
    binding: Binding = field(compare=False)
    target_cost: ForwardCost = field(compare=False)
    draft_cost: ForwardCost | None = field(compare=False)
    load_seconds: float = field(compare=False)
    """An estimate."""
    memory: Mapping[str, float] = field(compare=False, default_factory=dict)
    """The share that its engine takes of each memory that it uses."""
    gpus: tuple[Gpu, ...] = field(compare=False, default=())
    hardware: HardwareKey | None = field(compare=False, default=None)
    replicas: int = field(compare=False, default=1)
    ar_replicas: int = field(compare=False, default=1)
    """How many engines the machine holds without the draft."""
    most_tree_nodes: int = field(compare=False, default=MAX_TREE_NODES)
    """The widest tree that memory allows."""
    full_kv_pages: int | None = field(compare=False, default=None)
    """The KV pool if no room is left for trees, or with no draft for lookup."""

    @property
    def placement(self) -> Placement:
        return self.spec.placement

    @cached_property
    def ar_placement(self) -> Placement:
        """The target's devices alone: plain decoding and lookup leave the draft's free."""
        return self.placement.without_draft()

    @property
    def draft(self) -> str | None:
        """The draft's name with its precision."""
        draft = self.spec.draft
        return f"{self.draft_model}{INT8_SUFFIX}" if draft and draft.int8 else self.draft_model

    @property
    def draft_model(self) -> str | None:
        """The draft's name without `int8`, which hardly changes how often it is accepted."""
        if (draft := self.spec.draft) is None:
            return None
        return f"{SELF_DRAFT} ({draft.quantize})" if draft.quantize else draft.name

    @property
    def modes(self) -> tuple[Mode, ...]:
        return ("ar", "sd", "ssd") if self.placement.draft_is_worker else ("ar", "sd")

    def can_run(self, strategy: Strategy) -> bool:
        """With no draft, SD is only lookup."""
        has_draft = self.spec.draft is not None or not strategy.uses_draft
        return strategy.mode in self.modes and has_draft and strategy.tree_nodes <= self.most_tree_nodes


@dataclass(frozen=True)
class Candidate:
    """What one trial times."""

    deployment: Deployment
    strategy: Strategy
    concurrency: int
    tiles: TileSet = "tuned"

    @property
    def placement(self) -> Placement:
        return self.deployment.placement if self.strategy.uses_draft else self.deployment.ar_placement

    @property
    def rows(self) -> int:
        """The most rows in the target's pass."""
        return self.rows_at(self.strategy.most_drafted)

    def rows_at(self, size: float) -> int:
        """Returns the rows for proposals of this mean size, padded as the runtime pads them."""
        most, widest = self.deployment.spec.capacity.max_batch, self.strategy.most_drafted + 1
        if self.strategy.varies:
            return bucket(round(self.concurrency * (size + 1)), most * widest)
        return bucket(self.concurrency, most) * widest

    @property
    def label(self) -> str:
        where = self.deployment.name if self.strategy.uses_draft else self.placement
        return f"{self.strategy.label} on {where}"

    @cached_property
    def work(self) -> Work:
        """A key that is equal for candidates whose rounds do the same work, so that they share timings."""
        is_plain = not self.strategy.uses_draft and self.tiles == "default"  # the same with any draft loaded
        where = str(self.placement) if is_plain else self.deployment.name
        return where, self.concurrency, self.tiles, self.strategy.branches, *work_of(self.strategy)


@dataclass(frozen=True)
class CandidateConfig:
    deployment: Deployment
    tiles: TileSet
    candidates: tuple[Candidate, ...]
    """By rising concurrency. One in AR may have been timed on a deployment with the same target devices."""
    max_batch: int | None = None
    """None is the deployment's, like `prefill_chunk`."""
    prefill_chunk: int | None = None

    @classmethod
    def of(cls, candidate: Candidate) -> "CandidateConfig":
        return cls(candidate.deployment, candidate.tiles, (candidate,))

    @property
    def capacity(self) -> Capacity:
        return self.deployment.spec.capacity.limited(self.max_batch, self.prefill_chunk)

    @property
    def unscheduled(self) -> "CandidateConfig":
        return replace(self, max_batch=None, prefill_chunk=None)

    def scheduled(self, max_batch: int | None = None, prefill_chunk: int | None = None) -> "CandidateConfig":
        return replace(
            self, max_batch=max_batch or self.max_batch, prefill_chunk=prefill_chunk or self.prefill_chunk
        )

    def nearest(self, batch: int) -> Candidate:
        return min(self.candidates, key=lambda each: abs(math.log(each.concurrency / batch)))

    @cached_property
    def policy(self) -> Policy:
        """The policy that gives each batch size the strategy of the nearest concurrency, by ratio."""
        entries = [PolicyEntry(1, self.candidates[0].strategy)]
        for below, above in pairwise(self.candidates):
            if above.strategy != below.strategy:
                midpoint = math.isqrt(below.concurrency * above.concurrency)
                entries.append(PolicyEntry(midpoint + 1, above.strategy))
        return Policy(tuple(entries))

    @property
    def mode(self) -> Mode:
        """The most speculative mode that the policy uses."""
        return max(self.policy.modes, key=MODES.index)

    @property
    def varies(self) -> bool:
        return any(each.strategy.varies for each in self.candidates)

    @property
    def placement(self) -> Placement:
        return self.deployment.placement if self.draft else self.deployment.ar_placement

    @property
    def draft(self) -> str | None:
        return self.deployment.draft if self.policy.needs_draft else None

    @property
    def reached(self) -> list[PolicyEntry]:
        """The policy's entries up to `max_batch`. The others serve a user who raises it."""
        return [each for each in self.policy.entries if each.min_batch <= self.capacity.max_batch]

    @property
    def label(self) -> str:
        first, *later = self.reached
        parts = [f"{entry.strategy.label} from batch {entry.min_batch}" for entry in later]
        return "; ".join([first.strategy.label, *parts])

    @property
    def complexity(self) -> tuple[int, int, bool]:
        return MODES.index(self.mode), self.placement.devices, self.varies

    def on_default_tiles(self) -> "CandidateConfig":
        candidates = tuple(replace(each, tiles="default") for each in self.candidates)
        return replace(self, tiles="default", candidates=candidates)
