"""The loaded models with their scheduler and decode loop. Only the engine's thread touches it."""

from contextlib import ExitStack
from dataclasses import replace

from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.errors import InputError
from ssd_runtime.loop.decode import DecodeLoop
from ssd_runtime.loop.drift import DriftWatch
from ssd_runtime.outputs import Status
from ssd_runtime.placement import Binding
from ssd_runtime.policy import Policy
from ssd_runtime.scheduling.scheduler import Scheduler
from ssd_runtime.spec import EngineSpec, Options, Tiles
from ssd_runtime.speculation.draft_model.client import RemoteDraft
from ssd_runtime.speculation.draft_model.proposer import Speculation
from ssd_runtime.speculation.draft_model.runner import LocalDraft, load_draft
from ssd_runtime.speculation.proposer import Draft
from ssd_runtime.steps.buckets import draft_chunk
from ssd_runtime.steps.loading import memory_errors
from ssd_runtime.steps.rank_group import RankGroup
from ssd_runtime.steps.target import TargetRunner
from ssd_runtime.timeline import Span, TimelineRecorder

_COUNTS = (
    *("prompt_tokens", "cached_tokens", "generated_tokens", "steps", "rounds"),
    *("drafted", "accepted", "cache_lookups", "cache_hits"),
)


class Core:
    def __init__(self, spec: EngineSpec, binding: Binding, options: Options) -> None:
        self.spec = spec
        self.scheduler = Scheduler(spec.capacity, options.prefix_cache)
        self._timeline, self._drift = TimelineRecorder(), DriftWatch(options.tuned_range)
        self.worker: RemoteDraft | None = None
        self.group: RankGroup | None = None
        self._draft: Draft | None = None
        self._speculation: Speculation | None = None
        with ExitStack() as resources, memory_errors("engine"):
            self._load(binding, options, resources)
            self.close = resources.pop_all().close
        if self._draft and spec.draft:
            context = min(spec.capacity.max_context, read_config(spec.draft).context)
            chunk = draft_chunk(spec.capacity)
            self._speculation = Speculation(self._draft, self.scheduler, context, chunk, self._timeline)
        self.decoder = DecodeLoop(
            self.target, self._speculation, self.scheduler, spec.policy, self._timeline, self._drift
        )

    def _load(self, binding: Binding, options: Options, resources: ExitStack) -> None:
        """Workers start first, and load while this process does."""
        spec = self.spec
        if spec.placement.draft_is_worker and binding.draft:
            self._draft = self.worker = RemoteDraft(spec, binding.draft, options)
            resources.callback(self.worker.close)
        if spec.placement.ranks > 1:
            from ssd_runtime.ranks import start_ranks  # torch.distributed is needed only here

            self.group = start_ranks(spec, binding, options)
            resources.callback(self.group.close)
        self.target = TargetRunner(spec, binding.ranks[0], options, self.group)
        resources.callback(self.target.backend.close)
        if self.worker:
            self.worker.await_ready()
        elif spec.draft:
            self._draft = LocalDraft(load_draft(spec, self.target.backend), spec, self._timeline)

    @property
    def idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    def poll(self) -> None:
        """Look after the workers."""
        if self._speculation:
            self._speculation.poll()
        if self.group and self.idle:
            self.group.check()

    def planned(self, policy: Policy | None, tiles: Tiles | None) -> EngineSpec:
        """The spec after a reconfiguration, if one is possible now."""
        if not self.idle:
            raise InputError(
                "An engine can be reconfigured only while it is idle. Let its requests end first."
            )
        return replace(self.spec, policy=policy or self.spec.policy, tiles=tiles or self.spec.tiles)

    def reconfigure(self, spec: EngineSpec) -> None:
        sum_order = self.target.tiling.sum_order
        with memory_errors("engine"):
            self.target.configure(spec.policy, spec.tiles)
            if self._draft:
                self._draft.configure(spec.policy, spec.tiles)
        if self.target.tiling.sum_order != sum_order:
            self.scheduler.clear_prefix_cache()
        self.spec, self.decoder.policy = spec, spec.policy

    def record(self, spans: list[Span] | None) -> None:
        """Record into `spans` from now on, or stop."""
        if self.worker:
            self._timeline.extend(self.worker.record(spans is not None))
        self._timeline.spans = spans

    def status(self, failure: str | None = None) -> Status:
        draft, scheduler = self._draft, self.scheduler
        return Status(
            failure=failure,
            draft="none" if draft is None else "ready" if draft.ready else "restarting",
            draft_restarts=draft.restarts if draft else 0,
            waiting=len(scheduler.waiting),
            running=len(scheduler.running),
            pages=self.spec.capacity.kv_pages,
            free_pages=scheduler.free_pages,
            preemptions=scheduler.preemptions,
            drift=self._drift.reason,
            **{name: self.decoder.counts[name] for name in _COUNTS},
        )
