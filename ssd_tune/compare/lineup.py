"""Keeps the engines of several specs, loading as few as will do."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

from ssd_runtime.engine import Engine
from ssd_runtime.hardware.binding import Assignment, assign
from ssd_runtime.hardware.defaults import spec_needs
from ssd_runtime.hardware.key import HardwareKey
from ssd_runtime.hardware.machine import Machine
from ssd_runtime.hardware.memory import usable
from ssd_runtime.spec import EngineSpec, Options
from ssd_tune.measure import Load, Sample, run_load
from ssd_tune.measure.interference import InterferenceMonitor

_WARM_UP_TOKENS = 8


def sized_for(spec: EngineSpec, loads: Sequence[Load]) -> EngineSpec:
    """Room for these loads, and no larger a KV pool than they use, so that several engines fit at once."""
    capacity, batch = spec.capacity, max(load.concurrency for load in loads)
    longest = max(len(prompt) + load.max_tokens for load in loads for prompt in load.prompts)
    capacity = replace(
        capacity,
        max_batch=max(capacity.max_batch, batch),
        max_context=max(capacity.max_context, longest),
        kv_pages=batch * (longest // capacity.page_size + 2),
    )
    return replace(spec, capacity=capacity)


def place(spec: EngineSpec, machine: Machine, prefer: HardwareKey | None = None) -> Assignment:
    """Raises InputError or OutOfMemory if this machine cannot run the spec."""
    needs = spec_needs(spec)
    assignment = assign(spec.placement, machine, needs, prefer)
    assignment.require_room(needs, spec.capacity.kv_pages)
    return assignment


def disturbances(samples: Sequence[Sample]) -> list[str]:
    """A sentence if other work shared the devices, or nothing."""
    causes = [sample.disturbance for sample in samples if sample.disturbance]
    return (
        [f"In {len(causes)} of {len(samples)} runs {causes[0]}, so speeds may be too low."] if causes else []
    )


def _can_run(loaded: EngineSpec, wanted: EngineSpec) -> bool:
    """Whether a change of policy and tiles is enough."""
    host = loaded.without_draft() if wanted.draft is None else loaded
    fixed = ("draft", "placement", "numerics", "capacity")
    return all(getattr(host, name) == getattr(wanted, name) for name in fixed)


class Lineup:
    """Where the engines do not fit in memory together, only one is loaded at a time."""

    def __init__(self, placed: Mapping[str, tuple[EngineSpec, Assignment]], options: Options) -> None:
        self._placed, self._options = placed, options
        self._engines: dict[str, Engine] = {}
        self._hosts: dict[str, str] = {}  # name -> the name whose engine runs it
        self._warm: dict[str, str] = {}  # host -> the name that it ran last
        for name, (spec, _) in sorted(placed.items(), key=lambda item: item[1][0].draft is None):
            able = (host for host in self._hosts.values() if _can_run(placed[host][0], spec))
            self._hosts[name] = next(able, name)
        self.together = self._fit_together()

    def engine(self, name: str) -> Engine:
        """Set up as that spec says."""
        host, spec = self._hosts[name], self._placed[name][0]
        if host not in self._engines:
            if not self.together:
                self.close()
            loaded, assignment = self._placed[host]
            self._engines[host] = Engine(loaded, binding=assignment.binding, options=self._options)
        engine = self._engines[host]
        if (engine.spec.policy, engine.spec.tiles) != (spec.policy, spec.tiles):
            engine.reconfigure(spec.policy, spec.tiles)
        return engine

    def run(self, name: str, load: Load) -> Sample:
        engine, host = self.engine(name), self._hosts[name]
        if self._warm.get(host) != name:
            short = [prompt[:_WARM_UP_TOKENS] for prompt in load.prompts[:1]]
            run_load(engine, Load(short, min(load.max_tokens, _WARM_UP_TOKENS), ignore_eos=True))
            self._warm[host] = name
        watch = InterferenceMonitor(engine.binding, self._placed[name][1].gpus, len(self._engines))
        sample = run_load(engine, load)
        return replace(sample, disturbance=watch.disturbance())

    def close(self) -> None:
        self._warm.clear()
        while self._engines:
            self._engines.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fit_together(self) -> bool:
        asked: Counter[str] = Counter()
        free = {}
        for spec, assignment in (self._placed[host] for host in set(self._hosts.values())):
            for use in assignment.uses(spec_needs(spec)):
                asked[use.where] += use.footprint.total(spec.capacity.kv_pages)
                free[use.where] = usable(use.free)
        return all(asked[where] <= free[where] for where in asked)
