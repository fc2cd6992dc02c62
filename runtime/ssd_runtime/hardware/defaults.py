"""The placement, numerics and KV pool of an engine that nobody has tuned."""

from dataclasses import replace

from ssd_kernels.numerics import FloatType, Numerics
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.hardware.assignment import Assignment, local_part
from ssd_runtime.hardware.binding import assign
from ssd_runtime.hardware.host import probe_cpu
from ssd_runtime.hardware.job import current_job
from ssd_runtime.hardware.machine import Machine
from ssd_runtime.hardware.memory import Needs, Resident, memory_needs
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.placement import Placement
from ssd_runtime.policy import Policy
from ssd_runtime.spec import Capacity, EngineSpec, ModelSource

MOST_DRAFT_CORES = 16
"""Beyond this, a small model's threads mostly wait for each other."""
PREFILL_CHUNKS = {"cpu": Capacity.prefill_chunk, "gpu": 1024}


def default_numerics(device_name: str, dtype: FloatType) -> Numerics:
    if device_name.startswith("cuda"):
        return Numerics("triton", dtype, dtype)
    native = dtype == "bf16" and "avx512_bf16" in probe_cpu().features
    return Numerics("cpu", "bf16" if native else "fp32", default_kv("cpu", dtype))


def default_kv(kind: str, dtype: FloatType) -> FloatType:
    return dtype if kind == "gpu" or dtype == "bf16" else "fp32"


def draft_kv(placement: Placement, target_kv: FloatType, dtype: FloatType) -> FloatType:
    """Returns the draft's KV type: the target's, unless the draft is on another kind of device."""
    same_kind = placement.draft in ("shared", placement.target)
    return target_kv if same_kind else default_kv(placement.draft, dtype)


def default_spec(
    target: ModelSource,
    draft: ModelSource | None,
    policy: Policy,
    *,
    placement: Placement | None = None,
    numerics: Numerics | None = None,
    machine: Machine | None = None,
    **capacity: int,
) -> EngineSpec:
    """Returns a spec, with this machine's defaults for the placement, numerics and capacity not given.

    Raises OutOfMemory if one longest request cannot fit.
    """
    machine = machine or probe_machine()
    config = read_config(target)
    if placement is not None:
        placements = [placement]
    elif machine.gpus and (numerics is None or numerics.backend == "triton"):
        placements = _gpu_placements(config, machine, policy, draft is not None)
    else:
        placements = [_cpu_placement(machine, policy, draft is not None)]
    for each in placements:
        limits = Capacity(**{"prefill_chunk": PREFILL_CHUNKS[each.target], **capacity})
        device = machine.gpus[0].device if each.target == "gpu" and machine.gpus else "cpu"
        chosen_numerics = numerics or default_numerics(device, config.dtype)
        spec = EngineSpec(target, draft, each, chosen_numerics, policy, limits)
        needs = spec_needs(spec)
        assignment = assign(each, machine, needs)
        least = capacity.get("kv_pages", needs.least_pages)
        if assignment.pages(needs) >= least:
            break
    assignment.require_room(needs, least)
    pages = capacity.get("kv_pages", min(needs.most_pages, assignment.pages(needs)))
    return replace(spec, capacity=replace(limits, kv_pages=pages))


def spec_needs(spec: EngineSpec) -> Needs:
    """Returns the memory that the spec's roles need. Reads the models' config files."""
    config, placement = read_config(spec.target), spec.placement
    draft = None
    if spec.draft is not None:
        drafter = read_config(spec.draft)
        draft = Resident(drafter, draft_kv(placement, spec.numerics.kv, drafter.dtype))
    return memory_needs(Resident(config, spec.numerics.kv), draft, placement, spec.capacity, spec.policy)


def assign_spec(spec: EngineSpec, machine: Machine | None = None) -> Assignment:
    """Chooses devices for the spec, preferring those with room for its models."""
    return assign(spec.placement, machine, spec_needs(spec))


def _cpu_placement(machine: Machine, policy: Policy, drafted: bool) -> Placement:
    cores = machine.cpu.fast_cores
    if not drafted or "ssd" not in policy.modes:
        return Placement("cpu", 1, cores, "shared" if drafted else "none")
    draft_cores = max(1, min(cores // 4, MOST_DRAFT_CORES))
    return Placement("cpu", 1, max(1, cores - draft_cores), "cpu", draft_cores)


def _gpu_placements(config: ModelConfig, machine: Machine, policy: Policy, drafted: bool) -> list[Placement]:
    """Lists GPU placements, fewest GPUs first. For SSD the draft gets a spare GPU, or else CPU cores."""
    placements = []
    for alone in gpu_targets(config, machine):
        if drafted and "ssd" in policy.modes:
            placements += with_draft_worker(alone, machine)
        else:
            placements.append(replace(alone, draft="shared") if drafted else alone)
    return placements


def gpu_targets(config: ModelConfig, machine: Machine) -> list[Placement]:
    """Lists a placement for each degree that the model splits over, on alike GPUs or a torchrun job."""
    names, job = [gpu.name for gpu in machine.gpus], current_job()
    most = max(map(names.count, names), default=0)
    degrees = list(range(1, most + 1))
    if job and job.local_size <= most < job.size:
        degrees.append(job.size)
    return [Placement("gpu", ranks) for ranks in degrees if config.splits_over(ranks)]


def with_draft_worker(alone: Placement, machine: Machine) -> list[Placement]:
    """Adds a draft worker on a spare GPU, if any, and on spare cores. Each GPU rank keeps one core busy."""
    ranks = local_part(alone).ranks
    cores = max(1, min(machine.cpu.fast_cores - ranks, MOST_DRAFT_CORES))
    on_gpu = [replace(alone, draft="gpu")] if ranks < len(machine.gpus) else []
    return [*on_gpu, replace(alone, draft="cpu", draft_cores=cores)]
