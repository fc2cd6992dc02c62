"""Runs loads under several specs in this process, on as few engines as will do."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from operator import ge
from weakref import WeakKeyDictionary

from ssd_runtime.engine import Engine
from ssd_runtime.hardware.binding import Assignment, assign
from ssd_runtime.hardware.defaults import spec_needs
from ssd_runtime.hardware.key import HardwareKey
from ssd_runtime.hardware.machine import Machine
from ssd_runtime.spec import Capacity, EngineSpec, Options
from ssd_tune.measure import Load, Sample, run_load
from ssd_tune.measure.engine_pool import EnginePool, memory_shares
from ssd_tune.measure.interference import InterferenceMonitor

_WARM_UP_TOKENS = 8
_CACHED_REQUESTS = 64


def sized_for(spec: EngineSpec, loads: Sequence[Load], longest_served: int = 0) -> EngineSpec:
    """Returns the spec with just enough KV pages for these loads, so that several engines fit at once.

    To serve traffic whose requests have up to `longest_served` tokens, it keeps a prefix cache too.
    """
    capacity, batch = spec.capacity, max(load.concurrency for load in loads)
    longest = max(len(prompt) + load.length(n) for load in loads for n, prompt in enumerate(load.prompts))
    pages = capacity.pages_for(longest_served) + 1 if longest_served else 0
    served = max(pages, min(capacity.kv_pages, max(capacity.max_batch, _CACHED_REQUESTS) * pages))
    capacity = replace(
        capacity,
        max_batch=max(capacity.max_batch, batch),
        max_context=max(capacity.max_context, longest, longest_served),
        kv_pages=max(served, batch * (longest // capacity.page_size + 2)),
        prefill_chunk=max(capacity.prefill_chunk, Capacity.prefill_chunk),  # so that a batch fills in time
    )
    return replace(spec, capacity=capacity)


def place(spec: EngineSpec, machine: Machine, prefer: HardwareKey | None = None) -> Assignment:
    """Returns the spec's devices. Raises InputError or OutOfMemory if this machine cannot run it."""
    needs = spec_needs(spec)
    assignment = assign(spec.placement, machine, needs, prefer)
    assignment.require_room(needs, spec.capacity.kv_pages)
    return assignment


def disturbances(samples: Sequence[Sample]) -> list[str]:
    """Returns a warning if other work shared the devices."""
    causes = [sample.disturbance for sample in samples if sample.disturbance]
    return (
        [f"In {len(causes)} of {len(samples)} runs {causes[0]}, so speeds may be too low."] if causes else []
    )


def _can_run(loaded: EngineSpec, wanted: EngineSpec) -> bool:
    """Tells whether a loaded engine can run another spec by a change of policy, tiles and scheduling."""
    host = loaded.without_draft() if wanted.draft is None else loaded
    has_room = all(map(ge, astuple(host.capacity), astuple(wanted.capacity)))
    return has_room and all(
        getattr(host, n) == getattr(wanted, n) for n in ("draft", "placement", "numerics")
    )


class BenchRunner:
    def __init__(self, placed: Mapping[str, tuple[EngineSpec, Assignment]], options: Options) -> None:
        self._placed = placed
        self._pool: EnginePool[str, Engine] = EnginePool(
            lambda name: memory_shares(*placed[name]),
            lambda name: Engine(placed[name][0], binding=placed[name][1].binding, options=options),
            lambda engine: engine.close(),
        )
        self._hosts: dict[str, str] = {}  # for each name, the name whose engine runs it
        self._warm: WeakKeyDictionary[Engine, str] = WeakKeyDictionary()  # the name that each engine ran last
        for name, (spec, _) in sorted(placed.items(), key=lambda item: item[1][0].draft is None):
            able = (host for host in self._hosts.values() if _can_run(placed[host][0], spec))
            self._hosts[name] = next(able, name)
        self.fit_together = self._pool.fit_together(set(self._hosts.values()))

    def engine(self, name: str, capacity: Capacity | None = None) -> Engine:
        """Returns a loaded engine, reconfigured if need be to the named spec, or to this capacity."""
        engine, spec = self._pool.get(self._hosts[name]), self._placed[name][0]
        batch, chunk = (capacity or spec.capacity).max_batch, (capacity or spec.capacity).prefill_chunk
        wanted = spec.policy, spec.tiles, engine.spec.capacity.limited(batch, chunk)
        if (engine.spec.policy, engine.spec.tiles, engine.spec.capacity) != wanted:
            engine.reconfigure(spec.policy, spec.tiles, max_batch=batch, prefill_chunk=chunk)
        return engine

    def run(self, name: str, load: Load) -> Sample:
        return self.serve(name, load, self._placed[name][0].capacity)

    def serve(self, name: str, load: Load, capacity: Capacity) -> Sample:
        """Runs the load with this `max_batch` and budget of tokens."""
        engine = self.engine(name, capacity)
        if self._warm.get(engine) != name:
            short = [prompt[:_WARM_UP_TOKENS] for prompt in load.prompts[:1]]
            run_load(engine, Load(short, min(load.max_tokens, _WARM_UP_TOKENS), ignore_eos=True))
            self._warm[engine] = name
        ours = Counter(gpu for host in self._pool.loaded for gpu in self._placed[host][1].gpus)
        monitor = InterferenceMonitor(engine.binding, self._placed[name][1].gpus, ours)
        return replace(run_load(engine, load), disturbance=monitor.disturbance())

    def close(self) -> None:
        self._pool.close()
