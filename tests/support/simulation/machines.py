"""The simulated machines. Each seed draws a somewhat different one, so that the optimum moves."""

import random
from dataclasses import dataclass, replace
from functools import cache

from ssd_kernels.numerics import Numerics
from ssd_runtime.placement import Binding, Device, Placement
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import Capacity, EngineSpec, ModelSource
from ssd_tune.plan import Demand
from ssd_tune.plan.hardware import HardwareSettings
from ssd_tune.search.candidates import Deployment, ForwardCost
from ssd_tune.search.passes.plan.deployments import plan_deployments
from ssd_tune.search.space import SearchSpace
from ssd_tune.settings import ModelSettings, load_group

from .host import Noise
from .text import Draft
from .timing import Passes, Timing


@dataclass(frozen=True)
class Overheads:
    """Seconds. Those of the H100 node are estimates, good to a factor of two: none was measured."""

    load: float
    compile: float
    """Added to the first load at each tensor-parallel degree."""
    load_draft: float
    """For a trace."""
    capture_prefill: float
    """Once for each tile set on an engine. A load includes it for the default tiles."""
    capture_target: float
    """Once for each draft length and tile set on an engine."""
    capture_draft: float
    """Once for each shape of the draft's round and tile set on an engine."""
    tune_row_count: float
    """To find all that tiles can gain at one row count of the target. The draft takes a third of it."""


_CPU_OVERHEADS = Overheads(6.5, 0.0, 1.0, 0.1, 0.04, 0.04, 4.0)
_H100_OVERHEADS = Overheads(
    load=55.0,  # 140 GB; with compiling, the middle of an estimated 55-110 s
    compile=30.0,  # about 15 Triton binaries in series, at 1-3 s each
    load_draft=5.0,
    capture_prefill=5.9,  # all graphs take 7-10 s, and 36 of 52 are for prefill
    capture_target=1.7,  # of the rest, the target has 46 ops in 70
    capture_draft=0.9,
    tune_row_count=40.0,  # four tiles for each of five shapes, at 2 s a compile
)

# Milliseconds by rows. SmolLM2 1.7B and 135M were measured on two Skylake cores, the draft in int8.
_SMOLLM2 = {1: 212, 2: 216, 4: 220, 6: 246, 8: 303, 16: 585, 128: 3100}
_SMOLLM2_DRAFT = {
    True: {1: 11, 2: 12, 4: 17, 6: 21, 8: 26, 16: 51, 128: 330},
    False: {1: 18, 2: 18.5, 4: 20, 6: 23, 8: 27, 16: 50, 128: 310},
}
# Llama 70B on four H100s: other engines' published kernel times, and 3.8 ms for the rest of a pass, which
# gives the SSD paper's 55 tok/s. The 1B draft's times are estimates.
_LLAMA = {rows: time + 3.8 for rows, time in {1: 13.7, 8: 15.2, 32: 15.2, 64: 16.2, 1024: 58}.items()}
_LLAMA_BY_RANKS = {2: 1.75, 4: 1.0, 8: 0.72}
_LLAMA_DRAFT = {True: {1: 1.1, 16: 1.25, 64: 1.7, 1024: 7.0}, False: {1: 1.4, 16: 1.5, 64: 1.75, 1024: 5.5}}
_LLAMA_DRAFT_ON_CORES = {True: {1: 17, 8: 22, 128: 260}, False: {1: 32, 8: 35, 128: 260}}


@dataclass(frozen=True)
class Machine:
    timings: dict
    """By deployment."""
    overheads: Overheads
    noise: Noise
    budget: float
    """The seconds that a search on it gets by default."""
    draft: Draft | None = None
    """Stands for every deployment's, in place of the made-up ones."""

    @property
    def deployments(self):
        return tuple(self.timings)


def noisy_cpu(seed):
    """Two shared cores, from a Zen 3 to a Skylake. SD on both cores usually wins."""
    draw = random.Random(f"noisy cpu {seed}").uniform
    scale = draw(0.5, 1.0)
    target = Passes(f"{seed} target", _SMOLLM2, scale, 2 ** draw(-1, 0.8), int(draw(1, 5)), 0.08, 6e-5)
    draft = Passes(f"{seed} draft", {}, scale * draw(0.75, 1.4), draw(0.7, 1.2), 1, 0.08, 3e-4)
    timings = _on_cores(2, target, draft, draw(1.4, 1.9), draw)
    return Machine(timings, replace(_CPU_OVERHEADS, load=4 + 4 * scale), Noise(0.05, 0.08, 2.0), 300)


def wide_cpu(seed):
    """Eight cores, of which four nearly fill the memory bus, and a slow draft. SSD wins."""
    draw = random.Random(f"wide cpu {seed}").uniform
    target = Passes(
        f"{seed} target", _SMOLLM2, draw(0.25, 0.35), draw(0.15, 0.4), int(draw(1, 5)), 0.06, 6e-5
    )
    draft = Passes(f"{seed} draft", {}, draw(0.45, 0.95), draw(0.04, 0.1), 1, 0.06, 3e-4)
    timings = _on_cores(8, target, draft, draw(1.0, 1.06), draw)
    return Machine(timings, _CPU_OVERHEADS, Noise(0.03, 0.04, 0.7), 300)


def h100_node(seed):
    """The planner's own deployments and roofline for model=llama3-70b on hardware=8xh100."""
    draw, timings = random.Random(f"h100 {seed}").uniform, {}
    targets = {
        ranks: Passes(f"{seed} target {ranks}", _LLAMA, scale * draw(0.93, 1.07), 1, 4, 0.03, 4e-6)
        for ranks, scale in _LLAMA_BY_RANKS.items()
    }
    scale, host_seconds = draw(0.85, 1.25), draw(0.0003, 0.0008)
    drafts = {
        (on_cores, int8): Passes(f"{seed} draft {on_cores} {int8}", table[int8], scale, 1, 4, 0.04, 2e-5)
        for on_cores, table in ((False, _LLAMA_DRAFT), (True, _LLAMA_DRAFT_ON_CORES))
        for int8 in table
    }
    for each in _planned_h100():
        draft = drafts[each.placement.draft == "cpu", each.spec.draft.int8]
        timings[each] = Timing(targets[each.placement.ranks], draft, host_seconds, 0.0)
    overheads = replace(_H100_OVERHEADS, load=_H100_OVERHEADS.load * draw(0.75, 1.25))
    return Machine(timings, overheads, Noise(0.01, 0.005), 600)


MACHINES = {"noisy-cpu": noisy_cpu, "wide-cpu": wide_cpu, "8xh100": h100_node}


@cache
def _planned_h100():
    model = load_group(ModelSettings, "model", "llama3-70b").for_planning()
    machine = load_group(HardwareSettings, "hardware", "8xh100").machine()
    space = load_group(SearchSpace, "space", "default")
    return plan_deployments(model, machine, Demand(8, 4096, None, 1), space, deterministic=True)


def _on_cores(cores, target, draft, half_cores_reading, draw):
    """Returns the timings with the cores shared and split in half, each with an int8 and a plain draft."""
    errors = [2 ** draw(-0.85, 0.85) for _ in range(4)]
    host_seconds, contention, timings = draw(0.0005, 0.002), draw(0.03, 0.12), {}

    def placed(passes, placement, **changes):
        reading, multiplying = (half_cores_reading, 2) if placement.draft_is_worker else (1, 1)
        changes |= {"scale": passes.scale * reading, "row_weight": passes.row_weight * multiplying / reading}
        name = f"{passes.name} {placement} {changes.get('milliseconds')}"
        return replace(passes, name=name, _known={}, **changes)

    def roofline(passes, stream_error, row_error):
        stream, row = passes.plain(1) * stream_error, passes.plain(4096) / 4096 * row_error
        return ForwardCost(stream * 2 ** draw(-0.15, 0.15), row * 2 ** draw(-0.15, 0.15))

    for placement in (
        Placement("cpu", 1, cores, "shared"),
        Placement("cpu", 1, cores // 2, "cpu", cores // 2),
    ):
        verifier = placed(target, placement)
        target_cost = roofline(verifier, *errors[:2])
        for int8, table in _SMOLLM2_DRAFT.items():
            drafter, source = placed(draft, placement, milliseconds=table), ModelSource("draft", int8=int8)
            models, capacity = (ModelSource("target"), source), Capacity(max_batch=16, kv_pages=512)
            spec = EngineSpec(*models, placement, Numerics("cpu"), Policy.always(Strategy("ar")), capacity)
            name, costs = f"{placement}{' (int8)' * int8}", (target_cost, roofline(drafter, *errors[2:]))
            deployment = Deployment(name, spec, Binding((Device(),)), *costs, 6.0, {"the host": 0.24})
            timings[deployment] = Timing(verifier, drafter, host_seconds, contention)
    return timings
