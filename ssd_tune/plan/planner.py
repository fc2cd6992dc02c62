"""Sorts the placements into those that fit, with their predicted speed, and those that do not."""

from dataclasses import dataclass, field, replace

from ssd_runtime.errors import InputError
from ssd_runtime.hardware.binding import Assignment, assign
from ssd_runtime.hardware.defaults import PREFILL_CHUNKS, default_kv, draft_kv
from ssd_runtime.hardware.machine import Machine, gibibytes
from ssd_runtime.hardware.memory import Needs, Resident, memory_needs
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.placement import Placement
from ssd_runtime.policy import Mode, Policy, Strategy
from ssd_runtime.spec import Capacity
from ssd_runtime.validation import check_number
from ssd_tune.plan.figures import Figures
from ssd_tune.plan.placements import possible_placements
from ssd_tune.plan.proposals import Kind, Prediction, predict_proposals
from ssd_tune.plan.roofline import DRAFT_LENGTHS, FAN_OUT_BUDGETS, Traffic, best_chains, timers

_MODES: dict[str, tuple[Mode, ...]] = {"none": ("ar",), "shared": ("ar", "sd")}


@dataclass(frozen=True)
class Demand:
    max_batch: int = Capacity.max_batch
    max_context: int = Capacity.max_context
    max_devices: int | None = None
    """GPUs, or cores on a machine with none."""
    concurrency: int = 1
    """The batch size that speeds are predicted for."""
    acceptance: float = 0.75
    """The assumed chance that the target keeps a drafted token. Only a search measures it."""
    copied: float = 0.3
    """The assumed share of an answer's tokens that lookup gets right. It depends wholly on the text."""
    prompt_tokens: int = 448
    answer_tokens: int = 128
    """A mean request's, like `prompt_tokens`."""
    prefill_chunk: int | None = None
    """By default, the device's own."""

    def __post_init__(self) -> None:
        check_number("concurrency", self.concurrency, 1, whole=True)
        check_number("max_batch", self.max_batch, 1, whole=True)
        check_number("acceptance", self.acceptance, 0, 1)
        check_number("copied", self.copied, 0, 0.9)
        if self.max_devices is not None:
            check_number("max_devices", self.max_devices, 1, whole=True)

    @property
    def traffic(self) -> Traffic:
        context = min(self.prompt_tokens + self.answer_tokens // 2, self.max_context)
        return Traffic(self.concurrency, context, self.acceptance, self.copied)


@dataclass(frozen=True)
class DeviceMemory:
    where: str
    weights: int
    working: int
    kv_pool: int
    free: int


@dataclass(frozen=True)
class Option:
    """A placement that fits. Its speeds are predicted tokens per second; an unknown GPU gives none."""

    placement: Placement
    gpus: tuple[int, ...]
    """The target's, then the draft's."""
    capacity: Capacity
    memory: tuple[DeviceMemory, ...]
    modes: tuple[Mode, ...]
    """Those that the placement allows."""
    speeds: dict[Mode, float]
    replicas: int
    idle_gpus: int
    """On this node, with all replicas running."""
    proposals: dict[Kind, Prediction] = field(default_factory=dict)
    """SD with other proposals than a fixed chain. Empty where the draft has a device of its own."""
    draft_length: int | None = None
    """The best K of `mode`, which is 0 for AR."""
    batch: int = 1
    """The requests that the speeds count: the concurrency, or as many as the KV pool holds."""

    @property
    def mode(self) -> Mode:
        return self.modes[-1]

    @property
    def speed(self) -> float | None:
        return self.speeds.get(self.mode)

    @property
    def node_speed(self) -> float | None:
        return None if self.speed is None else self.speed * self.replicas


@dataclass(frozen=True)
class Rejected:
    placement: Placement
    reason: str
    for_memory: bool = True


@dataclass(frozen=True)
class Plan:
    machine: Machine
    demand: Demand
    weight_bytes: int
    """The target's, whole."""
    options: tuple[Option, ...]
    """Fastest first."""
    rejected: tuple[Rejected, ...]

    @property
    def best(self) -> Option | None:
        return self.options[0] if self.options else None

    @property
    def shortfall(self) -> str | None:
        """A sentence on the memory that the model lacks, or None if a placement fits."""
        if self.options:
            return None
        plain = [each for each in self.rejected if each.placement.draft == "none"]
        widest = max((each for each in plain if each.for_memory), key=lambda each: each.placement.gpus)
        wider = [each for each in plain if each.placement.gpus > widest.placement.gpus]
        causes = " ".join(f"On {each.placement} it {each.reason}." for each in (widest, *wider))
        return f"Its weights are {gibibytes(self.weight_bytes)}. {causes}"


def make_plan(
    target: ModelConfig,
    draft: ModelConfig | None,
    machine: Machine,
    demand: Demand | None = None,
    figures: Figures | None = None,
) -> Plan:
    demand, figures = demand or Demand(), figures or Figures()
    default_chunk = PREFILL_CHUNKS["gpu" if machine.gpus else "cpu"]
    chunk = default_chunk if demand.prefill_chunk is None else demand.prefill_chunk
    capacity = Capacity(max(demand.max_batch, demand.concurrency), demand.max_context, prefill_chunk=chunk)
    longest = min(demand.max_context, target.context)
    request_pages = capacity.pages_for(min(demand.prompt_tokens + demand.answer_tokens, longest))
    options, rejected = [], []
    in_floats = replace(target, schemes={})  # so that the degrees which its groups forbid are listed too
    for placement in possible_placements(in_floats, draft is not None, machine, demand.max_devices):
        if problem := target.cut_problem(placement.ranks):
            rejected.append(Rejected(placement, f"cannot divide the checkpoint: {problem}", for_memory=False))
            continue
        modes = _MODES.get(placement.draft, ("ar", "sd", "ssd"))
        verifier, drafter = residents(target, draft, placement)
        widest = Strategy(modes[-1], max(DRAFT_LENGTHS), fan_out_budget=max(FAN_OUT_BUDGETS))
        needs = memory_needs(verifier, drafter, placement, capacity, Policy.always(widest))
        assignment = assign(placement, machine, needs)
        if shortage := assignment.shortage(needs, needs.least_pages):
            rejected.append(Rejected(placement, shortage))
            continue
        pages, replicas = (
            min(needs.most_pages, assignment.pages(needs)),
            replicas_in(assignment, needs, needs.least_pages),
        )
        traffic = replace(demand.traffic, batch=min(demand.concurrency, pages // request_pages))
        timer, draft_timer = timers(assignment, verifier, drafter, traffic, figures)
        chains = best_chains(timer, draft_timer, placement.draft_is_worker) if timer else {}
        option = Option(
            placement=placement,
            gpus=tuple(gpu.index for gpu in assignment.gpus),
            capacity=replace(capacity, kv_pages=pages),
            memory=_memory(assignment, needs, pages),
            modes=modes,
            speeds={mode: each.speed for mode, each in chains.items()},
            replicas=replicas,
            idle_gpus=len(machine.gpus) - replicas * len(assignment.gpus),
            proposals=predict_proposals(timer, draft_timer)
            if timer and not placement.draft_is_worker
            else {},
            draft_length=chains[modes[-1]].strategy.lookahead if modes[-1] in chains else None,
            batch=traffic.batch,
        )
        options.append(option)
    options.sort(key=lambda option: -(option.speed or 0))
    return Plan(machine, demand, target.shapes().weight_bytes, tuple(options), tuple(rejected))


def residents(
    target: ModelConfig, draft: ModelConfig | None, placement: Placement
) -> tuple[Resident, Resident | None]:
    verifier = Resident(target, default_kv(placement.target, target.dtype))
    if draft is None or placement.draft == "none":
        return verifier, None
    return verifier, Resident(draft, draft_kv(placement, verifier.kv, draft.dtype))


def _memory(assignment: Assignment, needs: Needs, pages: int) -> tuple[DeviceMemory, ...]:
    return tuple(
        DeviceMemory(
            use.where, use.footprint.weights, use.footprint.working, use.footprint.page * pages, use.free
        )
        for use in assignment.uses(needs)
    )


def replicas_in(assignment: Assignment, needs: Needs, pages: int) -> int:
    """Returns how many such engines the machine holds, each with these pages on devices of its own."""
    placement, machine = assignment.placement, assignment.machine
    if assignment.nodes > 1:
        return 1
    most = max(1, machine.cpu.usable_cores // (placement.cores + placement.gpus))
    for count in range(1, most):
        host = sum(use.footprint.total(pages) for use in assignment.uses(needs) if not use.gpu)
        machine = replace(
            machine,
            gpus=tuple(gpu for gpu in machine.gpus if gpu not in assignment.gpus),
            memory=replace(machine.memory, available=machine.memory.available - host),
        )
        try:
            assignment = assign(placement, machine, needs)
        except InputError:
            return count
        if assignment.shortage(needs, pages):
            return count
    return most
