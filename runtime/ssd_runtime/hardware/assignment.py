"""The devices chosen for a placement: their binding to roles, and whether the models fit them."""

import logging
import math
from dataclasses import dataclass, replace
from itertools import cycle, islice

from ssd_runtime.errors import OutOfMemory
from ssd_runtime.hardware.job import job_for
from ssd_runtime.hardware.machine import Gpu, Machine, gibibytes
from ssd_runtime.hardware.memory import Footprint, Needs, usable
from ssd_runtime.hardware.probe import UNPINNED
from ssd_runtime.placement import Binding, Device, Placement

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MemoryUse:
    """What the roles ask of one memory: a GPU's, or the host's."""

    gpu: Gpu | None
    footprint: Footprint
    free: int

    @property
    def where(self) -> str:
        return f"GPU {self.gpu.index}" if self.gpu else "the host"


@dataclass(frozen=True)
class Assignment:
    """A placement with its GPUs. Under torchrun it covers the first node; the others are taken as alike."""

    placement: Placement
    machine: Machine
    target_gpus: tuple[Gpu, ...] = ()
    draft_gpu: Gpu | None = None

    @property
    def local(self) -> Placement:
        return local_part(self.placement)

    @property
    def nodes(self) -> int:
        return math.ceil(self.placement.ranks / self.local.ranks)

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.target_gpus + ((self.draft_gpu,) if self.draft_gpu else ())

    @property
    def binding(self) -> Binding:
        """The devices of each role, with cores assigned in order, the target's first. Warns if unpinned."""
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

    def uses(self, needs: Needs) -> list[MemoryUse]:
        roles = list(zip(self._rank_gpus, needs.ranks, strict=False))
        if needs.draft is not None:
            roles.append((self.draft_gpu, needs.draft))
        uses, host = [], Footprint()
        for gpu, footprint in roles:
            if gpu is None or gpu.memory_free is None:
                host += footprint
            else:
                uses.append(MemoryUse(gpu, footprint, gpu.memory_free))
        return uses + ([MemoryUse(None, host, self.machine.memory.available)] if host.page else [])

    def pages(self, needs: Needs) -> int:
        """Returns the pages of the largest KV pool that fits with headroom."""
        return min(use.footprint.pages_in(use.free) for use in self.uses(needs))

    def shortage(self, needs: Needs, pages: int) -> str | None:
        """Describes the first memory that cannot hold a pool of this size, or returns None."""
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
    """Returns the placement with only the ranks that run on this node."""
    job = job_for(placement.ranks)
    return replace(placement, ranks=job.local_size) if job else placement
