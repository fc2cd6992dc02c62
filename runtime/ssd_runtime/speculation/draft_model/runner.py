"""The draft model with a drafter for each strategy, in the calling process."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from ssd_kernels.backend import Backend
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.errors import InputError
from ssd_runtime.hardware.defaults import default_numerics
from ssd_runtime.models.forward import LoadedModel, Model
from ssd_runtime.models.kv_cache import KVCache
from ssd_runtime.placement import Device
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import Capacity, EngineSpec, ModelSource, Options, Tiles
from ssd_runtime.speculation.draft_model.growing import GrowingDrafter
from ssd_runtime.speculation.draft_model.resources import DraftResources
from ssd_runtime.speculation.draft_model.sd import SdDrafter
from ssd_runtime.speculation.draft_model.ssd import SsdDrafter
from ssd_runtime.speculation.draft_model.wire import Query
from ssd_runtime.speculation.proposer import Proposal
from ssd_runtime.steps.inputs import StepInputs
from ssd_runtime.steps.loading import load_model, open_device
from ssd_runtime.steps.segment import Segment
from ssd_runtime.steps.sizes import BufferSizes, batch_ranges, bucket, buckets, draft_chunk, draft_sizes
from ssd_runtime.steps.step_cache import StepCache
from ssd_runtime.timeline import TimelineRecorder

Drafter = SdDrafter | GrowingDrafter | SsdDrafter


def _drafter(strategy: Strategy) -> type[Drafter]:
    return SsdDrafter if strategy.branches else GrowingDrafter if strategy.is_grown else SdDrafter


def draft_source(spec: EngineSpec) -> ModelSource:
    if spec.draft is None:
        raise InputError("This spec has no draft model. Give one.", "draft")
    return spec.draft


def open_draft_device(spec: EngineSpec, device: Device, options: Options) -> Backend:
    """Opens a draft's own device. A draft cannot change the output, so its sums may take any order."""
    numerics = spec.numerics
    if (device.name == "cpu") != (spec.placement.target == "cpu"):
        numerics = default_numerics(device.name, read_config(draft_source(spec)).dtype)
    return open_device(replace(numerics, deterministic=False), device, options)


def load_draft(spec: EngineSpec, backend: Backend) -> LoadedModel:
    loaded = load_model(draft_source(spec), backend, spec.capacity)
    return replace(loaded, vocabulary=min(loaded.vocabulary, read_config(spec.target).vocabulary))


class PrefillStep:
    def __init__(self, model: Model, capacity: Capacity, width: int) -> None:
        self._model = model
        self.inputs = StepInputs(model.backend, capacity, 1, width)
        self.replay = model.backend.capture(self._run)

    def _run(self) -> None:
        self._model.forward(self.inputs.tokens, self.inputs.layout)


class LocalDraft:
    """The draft model in this process. Its KV has the target's pages, then the branches' scratch slots."""

    ready = True
    _shared: DraftResources
    _drafters: dict[Strategy, Drafter]
    _prefills: dict[int, PrefillStep]

    def __init__(
        self,
        loaded: LoadedModel,
        spec: EngineSpec,
        timeline: TimelineRecorder,
        sizes: BufferSizes | None = None,
    ) -> None:
        """Allocates for the spec's policy, or for `sizes` if they are given."""
        self._loaded, self._capacity, self._timeline = loaded, spec.capacity, timeline
        self._cache: KVCache | None = None
        self._kept = StepCache(loaded.backend, loaded.weights.shapes.layers)
        self._allocate(sizes or draft_sizes(spec.policy, spec.capacity), spec.tiles)
        self.configure(spec.policy, spec.tiles)

    def configure(self, policy: Policy, tiles: Tiles) -> None:
        capacity, chunk = self._capacity, draft_chunk(self._capacity)
        sizes = self._sizes.covering(draft_sizes(policy, capacity))
        if sizes != self._sizes:
            self._drafters, self._prefills = {}, {}
            del self._shared
            if sizes.scratch > self._sizes.scratch:  # a GPU has no room for two pools, so the KV is lost
                self._cache = None
            self._kept.clear()
            self._allocate(sizes, tiles)
        self._shared = replace(self._shared, model=self._shared.model.with_tiles(tiles.draft))
        with self._kept.selecting():
            self._drafters = {
                strategy: _drafter(strategy)(self._shared, strategy, largest)
                for strategy, (_, largest) in batch_ranges(policy, capacity).items()
                if strategy.uses_draft
            }
            self._prefills = {width: self._prefill_step(width) for width in buckets(chunk, chunk)}

    @property
    def q_shape(self) -> tuple[int, int]:
        """The rows and columns that hold the q of any one round's proposals."""
        return self._sizes.chain_q, self._loaded.vocabulary

    def await_configured(self) -> None:
        """Does nothing: `configure` has finished when it returns."""

    def prefill(self, segment: Segment) -> None:
        position = (segment.start + segment.end) // 2
        with self._timeline.span("draft", "prefill", tokens=len(segment.tokens), position=position):
            step = self._prefills[bucket(len(segment.tokens), draft_chunk(self._capacity))]
            step.inputs.fill([segment])
            step.replay()

    def draft(self, queries: Sequence[Query], strategy: Strategy) -> Sequence[Proposal]:
        return self._drafters[strategy].draft(queries)

    def look_ahead(self, queries: Sequence[Query], proposals: Sequence[Proposal], strategy: Strategy) -> None:
        self._drafters[strategy].look_ahead(queries, proposals)

    def _allocate(self, sizes: BufferSizes, tiles: Tiles) -> None:
        loaded, rows = self._loaded, max(sizes.rows, draft_chunk(self._capacity))
        slots = self._capacity.kv_slots + sizes.scratch
        self._cache = self._cache or KVCache(loaded.backend, loaded.weights.shapes, slots)
        model = Model(loaded, self._cache, tiles.draft, rows, sizes.rows)
        q_rows = sizes.chain_q, sizes.branch_q, sizes.pass_q
        q = [loaded.backend.zeros((count, loaded.vocabulary), torch.float32) for count in q_rows]
        self._shared = DraftResources(model, self._capacity, self._kept, self._timeline, *q)
        self._sizes = sizes

    def _prefill_step(self, width: int) -> PrefillStep:
        model = self._shared.model
        key = PrefillStep, width, model.tiling.pass_key(width)
        return self._kept.get(key, 1, partial(PrefillStep, model, self._capacity, width))
