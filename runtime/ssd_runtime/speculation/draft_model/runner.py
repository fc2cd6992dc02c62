"""The draft model with a drafter for each strategy, in the calling process."""

from collections.abc import Sequence
from dataclasses import replace

from ssd_kernels.backend import Backend
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.errors import InputError
from ssd_runtime.hardware.defaults import default_numerics
from ssd_runtime.models.forward import LoadedModel, Model
from ssd_runtime.models.kv_cache import KVCache
from ssd_runtime.placement import Device
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import Capacity, EngineSpec, ModelSource, Options, Tiles
from ssd_runtime.speculation.draft_model.sd import SdDrafter
from ssd_runtime.speculation.draft_model.ssd import SsdDrafter
from ssd_runtime.speculation.draft_model.wire import Query
from ssd_runtime.speculation.proposer import Proposal
from ssd_runtime.steps.inputs import StepInputs
from ssd_runtime.steps.loading import load_model, open_device
from ssd_runtime.steps.segment import Segment
from ssd_runtime.steps.sizes import batch_ranges, bucket, buckets, draft_chunk, draft_rows, scratch_slots
from ssd_runtime.timeline import TimelineRecorder

Drafter = SdDrafter | SsdDrafter
_DRAFTERS: dict[str, type[Drafter]] = {"sd": SdDrafter, "ssd": SsdDrafter}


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

    def __init__(self, loaded: LoadedModel, spec: EngineSpec, timeline: TimelineRecorder) -> None:
        self._loaded, self._capacity, self._timeline = loaded, spec.capacity, timeline
        self._cache: KVCache | None = None
        self.configure(spec.policy, spec.tiles)

    def configure(self, policy: Policy, tiles: Tiles) -> None:
        capacity, chunk = self._capacity, draft_chunk(self._capacity)
        cache, rows = self._cache_with(scratch_slots(policy, capacity)), draft_rows(policy, capacity)
        model = Model(self._loaded, cache, tiles.draft, max(rows, chunk), rows)
        self._drafters = {
            strategy: _DRAFTERS[strategy.mode](model, strategy, capacity, largest, self._timeline)
            for strategy, (_, largest) in batch_ranges(policy, capacity).items()
            if strategy.lookahead
        }
        self._prefills = {width: PrefillStep(model, capacity, width) for width in buckets(chunk, chunk)}

    def prefill(self, segment: Segment) -> None:
        with self._timeline.span("draft", "prefill", tokens=len(segment.tokens)):
            step = self._prefills[bucket(len(segment.tokens), draft_chunk(self._capacity))]
            step.inputs.fill([segment])
            step.replay()

    def draft(self, queries: Sequence[Query], strategy: Strategy) -> Sequence[Proposal]:
        return self._drafters[strategy].draft(queries)

    def look_ahead(self, queries: Sequence[Query], proposals: Sequence[Proposal], strategy: Strategy) -> None:
        self._drafters[strategy].look_ahead(queries, proposals)

    def _cache_with(self, scratch: int) -> KVCache:
        """Returns a cache with this many scratch slots. If it must grow, the pages keep their KV."""
        paged, old = self._capacity.kv_pages * self._capacity.page_size, self._cache
        if old is not None and old.slots >= paged + scratch:
            return old
        self._cache = KVCache(self._loaded.backend, self._loaded.weights.shapes, paged + scratch)
        if old is not None:
            self._cache.copy_from(old, paged)
        return self._cache
