"""Gives each role of a placement its own devices on this machine."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, cycle, islice

from ssd_runtime.errors import InputError, OutOfMemory
from ssd_runtime.hardware.key import HardwareKey, link_class
from ssd_runtime.hardware.machine import GIB, LINKS, Gpu, Machine, counted, gibibytes
from ssd_runtime.hardware.memory import Footprint, Needs, usable
from ssd_runtime.hardware.probe import UNPINNED, probe_machine
from ssd_runtime.placement import Binding, Device, Placement
from ssd_runtime.torchrun import job_for

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Use:
    """What the roles ask of one memory: a GPU's, or the host's."""

    gpu: Gpu | None
    footprint: Footprint
    free: int

    @property
    def where(self) -> str:
        return f"GPU {self.gpu.index}" if self.gpu else "the host"


@dataclass(frozen=True)
class Assignment:
    """Under torchrun it covers the ranks on this node, the first. The other nodes are taken to be alike."""

    placement: Placement
    machine: Machine
    target_gpus: tuple[Gpu, ...] = ()
    draft_gpu: Gpu | None = None

    @property
    def local(self) -> Placement:
        return local_part(self.placement)

    @property
    def nodes(self) -> int:
        return -(-self.placement.ranks // self.local.ranks)

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.target_gpus + ((self.draft_gpu,) if self.draft_gpu else ())

    @property
    def binding(self) -> Binding:
        """Roles get cores in order, the target first. Warns if they cannot be pinned."""
        placement, cpu = self.local, self.machine.cpu
        crowded = placement.cores > cpu.usable_cores
        if crowded:
            logger.warning(
                f'The placement "{placement}" needs {placement.cores} cores and this process may use '
                f"{cpu.usable_cores}. It runs unpinned, and slowly."
            )
        elif placement.cores and not cpu.can_pin:
            logger.warning(UNPINNED)
        # Under a quota every container sees all the host's cores, and all would pin to the same few.
        pin = cpu.can_pin and not crowded and cpu.usable_cores == len(cpu.cores)
        cores = cycle(cpu.cores)

        def device(gpu: Gpu | None, count: int) -> Device:
            if gpu is not None:
                return Device(gpu.device, (next(cores),))
            return Device("cpu", tuple(islice(cores, count)), pin)

        ranks = tuple(device(gpu, placement.target_cores) for gpu in self._rank_gpus)
        draft = device(self.draft_gpu, placement.draft_cores) if placement.draft_is_worker else None
        return Binding(tuple(islice(cycle(ranks), self.placement.ranks)), draft)

    @property
    def _rank_gpus(self) -> tuple[Gpu | None, ...]:
        return self.target_gpus or (None,) * self.local.ranks

    def uses(self, needs: Needs) -> list[Use]:
        roles = list(zip(self._rank_gpus, needs.ranks, strict=False))
        if needs.draft is not None:
            roles.append((self.draft_gpu, needs.draft))
        uses, host = [], Footprint()
        for gpu, footprint in roles:
            if gpu is None or gpu.memory_free is None:
                host += footprint
            else:
                uses.append(Use(gpu, footprint, gpu.memory_free))
        return uses + ([Use(None, host, self.machine.memory.available)] if host.page else [])

    def pages(self, needs: Needs) -> int:
        """The largest KV pool that fits with headroom."""
        return min(use.footprint.pages_in(use.free) for use in self.uses(needs))

    def shortage(self, needs: Needs, pages: int) -> str | None:
        """Which memory cannot hold a pool of this size, if any."""
        for use in self.uses(needs):
            if use.footprint.pages_in(use.free) < pages:
                return (
                    f"needs {gibibytes(use.footprint.total(pages))} of memory on {use.where} "
                    f"({gibibytes(use.footprint.weights)} of it weights), which has "
                    f"{gibibytes(usable(use.free))} free after headroom"
                )
        return None

    def require_room(self, needs: Needs, pages: int) -> None:
        if shortage := self.shortage(needs, pages):
            raise OutOfMemory(
                f'The placement "{self.placement}" {shortage}. Free some memory, lower max_context, or '
                "use more devices; `ssd-tune plan` lists what fits."
            )


def local_part(placement: Placement) -> Placement:
    """What this node holds of it."""
    job = job_for(placement.ranks)
    return replace(placement, ranks=job.local_size) if job else placement


def assign(
    placement: Placement,
    machine: Machine | None = None,
    needs: Needs | None = None,
    prefer: HardwareKey | None = None,
) -> Assignment:
    """Chooses GPUs that match `prefer`, then that have room, are idle, and are best linked, in that order."""
    machine = machine or probe_machine()
    choices = list(_choices(placement, machine))
    if not choices:
        wanted = local_part(placement).gpus
        alike = ", the target's of one kind" * (len(machine.gpus) >= wanted)
        raise InputError(
            f'The placement "{placement}" needs {counted(wanted, "GPU")}{alike}, and this machine '
            f"has {machine}. {' '.join((*machine.notes, 'Show it more GPUs, or tune for this machine.'))}",
            "placement",
        )
    return min(choices, key=lambda choice: _drawbacks(choice, needs, prefer))


def bind(placement: Placement, machine: Machine | None = None, needs: Needs | None = None) -> Binding:
    return assign(placement, machine, needs).binding


def _choices(placement: Placement, machine: Machine) -> Iterator[Assignment]:
    for group in combinations(machine.gpus, local_part(placement).ranks * (placement.target == "gpu")):
        if len({gpu.name for gpu in group}) > 1:
            continue
        if placement.draft != "gpu":
            yield Assignment(placement, machine, group)
        else:
            yield from (
                Assignment(placement, machine, group, gpu) for gpu in machine.gpus if gpu not in group
            )


def _drawbacks(choice: Assignment, needs: Needs | None, prefer: HardwareKey | None) -> tuple[int, ...]:
    machine, target = choice.machine, choice.target_gpus
    weakest = machine.weakest_link(target)
    unlike = 0
    if prefer is not None:
        unlike += bool(target) and target[0].name != prefer.target.name
        unlike += link_class(choice) != prefer.link
        unlike += bool(choice.draft_gpu and prefer.draft and choice.draft_gpu.name != prefer.draft.name)
    return (
        unlike,
        needs is not None and choice.pages(needs) < needs.least_pages,
        sum(bool(gpu.processes) for gpu in choice.gpus),
        LINKS.index(weakest) if weakest else 0,
        -min((machine.room(gpu) // GIB for gpu in target), default=0),
        sum(LINKS.index(machine.link(*pair)) for pair in combinations(target, 2)),
        -(machine.room(choice.draft_gpu) // GIB) if choice.draft_gpu else 0,
    )
