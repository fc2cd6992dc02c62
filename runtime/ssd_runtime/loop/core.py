"""The loaded models with their scheduler and decode loop. Only the engine's thread touches it."""

import logging
from contextlib import ExitStack
from dataclasses import replace

from ssd_runtime.errors import InputError
from ssd_runtime.hardware.claims import release_cores
from ssd_runtime.loop.decode import DecodeLoop
from ssd_runtime.loop.drift import DriftMonitor
from ssd_runtime.outputs import Status
from ssd_runtime.placement import Binding
from ssd_runtime.policy import Policy
from ssd_runtime.scheduling.scheduler import Scheduler
from ssd_runtime.spec import EngineSpec, Options, Tiles
from ssd_runtime.speculation.registry import open_proposer
from ssd_runtime.steps.loading import memory_errors, with_runnable_tiles
from ssd_runtime.steps.rank_group import RankGroup
from ssd_runtime.steps.target import TargetRunner
from ssd_runtime.timeline import Span, TimelineRecorder

log = logging.getLogger(__name__)


class Core:
    def __init__(self, spec: EngineSpec, binding: Binding, options: Options) -> None:
        self.spec, self._loaded, self._options = spec, spec.capacity, options
        timeline, drift = TimelineRecorder(), DriftMonitor(options.tuned_range)
        self.group: RankGroup | None = None
        with ExitStack() as resources, memory_errors("engine"):
            resources.callback(release_cores, binding)
            spec = with_runnable_tiles(spec, options)
            # Workers start first, so that they load while this process does.
            self.proposer = open_proposer(spec, binding, options, timeline)
            resources.callback(self.proposer.close)
            if spec.placement.ranks > 1:
                from ssd_runtime.ranks import start_ranks  # torch.distributed is needed only here

                self.group = start_ranks(spec, binding, options)
                resources.callback(self.group.close)
            self.target = TargetRunner(spec, binding.ranks[0], options, self.group)
            resources.callback(self.target.backend.close)
            self.proposer.load(self.target.backend)
            self.close = resources.pop_all().close
        if missing := [path for path in options.timed_paths if path not in self.target.fast_paths]:
            log.warning("This config was timed with %s, and may be slower without.", " and ".join(missing))
        self.scheduler = Scheduler(spec.capacity, options.prefix_cache, self.proposer.release)
        self.loop = DecodeLoop(self.target, self.proposer, self.scheduler, spec.policy, timeline, drift)

    @property
    def idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    def poll(self) -> None:
        self.proposer.poll()
        if self.group and self.idle:
            self.group.check()

    def changed_spec(
        self,
        policy: Policy | None,
        tiles: Tiles | None,
        max_batch: int | None = None,
        prefill_chunk: int | None = None,
    ) -> EngineSpec:
        """Returns the spec with the values that are given. Raises InputError if it cannot be used now."""
        if not self.idle:
            raise InputError(
                "An engine can be reconfigured only while it is idle. Let its requests end first."
            )
        capacity = self.spec.capacity.limited(max_batch, prefill_chunk)
        for name, loaded in vars(self._loaded).items():
            if (value := getattr(capacity, name)) > loaded:
                raise InputError(
                    f"{name}={value} is above the {loaded} that the engine was loaded with. Load it anew.",
                    name,
                )
        return replace(
            self.spec, policy=policy or self.spec.policy, tiles=tiles or self.spec.tiles, capacity=capacity
        )

    def reconfigure(self, spec: EngineSpec) -> None:
        with memory_errors("engine"):
            tiles = with_runnable_tiles(replace(spec, capacity=self._loaded), self._options).tiles
            self.proposer.configure(replace(spec, tiles=tiles))  # first, so that a worker captures meanwhile
            kv_holds = self.target.configure(spec.policy, tiles)
            self.proposer.await_configured()
        if not kv_holds:
            self.scheduler.clear_prefix_cache()
        self.spec, self.loop.policy, self.scheduler.capacity = spec, spec.policy, spec.capacity

    def record(self, spans: list[Span] | None) -> None:
        """Records the timeline into `spans` from now on. None stops the recording."""
        self.loop.timeline.extend(self.proposer.record(spans is not None))
        self.loop.timeline.spans = spans

    def status(self, failure: str | None = None) -> Status:
        proposer, scheduler = self.proposer.status(), self.scheduler
        return Status(
            failure=failure,
            draft=proposer.state,
            draft_restarts=proposer.restarts,
            waiting=len(scheduler.waiting),
            running=len(scheduler.running),
            pages=self.spec.capacity.kv_pages,
            free_pages=scheduler.free_pages,
            preemptions=scheduler.preemptions,
            drift=self.loop.drift.reason,
            **self.loop.counts,
        )
