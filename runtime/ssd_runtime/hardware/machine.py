"""A snapshot of a machine. None always means "unknown", never zero."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal, get_args

from ssd_runtime.wording import counted

GIB = 2**30

GpuLink = Literal["nvswitch", "nvlink", "pcie-switch", "pcie-host", "pcie-socket", "unknown"]
"""Best first. PCIe traffic passes switches only, a host bridge, or the link between processor sockets."""
LINKS: tuple[GpuLink, ...] = get_args(GpuLink)


@dataclass(frozen=True)
class Cpu:
    name: str
    architecture: str
    features: tuple[str, ...]
    """Vector instructions, under Linux's names."""
    cores: tuple[int, ...]
    """The logical cores that this process may use: one of each physical core, then their SMT siblings."""
    physical_cores: int
    numa_nodes: tuple[tuple[int, ...], ...] = ()
    quota: float | None = None
    """A container's limit on CPU time, in cores; None if there is none."""
    can_pin: bool = True

    @property
    def usable_cores(self) -> int:
        """Threads that can all run at once."""
        return len(self.cores) if self.quota is None else max(1, min(len(self.cores), int(self.quota)))

    @property
    def fast_cores(self) -> int:
        """Threads that can each have a physical core."""
        return min(self.usable_cores, self.physical_cores)


@dataclass(frozen=True)
class Memory:
    total: int
    available: int
    """Free or reclaimable now, within `limit`."""
    limit: int | None = None
    """A container's limit; None if there is none."""


@dataclass(frozen=True)
class Gpu:
    """A whole GPU or a MIG instance."""

    index: int
    """CUDA's number for it in this process."""
    uuid: str
    name: str
    memory_total: int | None
    memory_free: int | None
    nvml_index: int = 0
    """nvidia-smi's number for it, or for the GPU that holds this MIG instance."""
    capability: tuple[int, int] | None = None
    mig: bool = False
    processes: tuple[int, ...] | None = ()
    """The ids of other processes that compute on it."""
    exclusive: bool = False
    """Whether its compute mode admits only one process."""

    @property
    def device(self) -> str:
        return f"cuda:{self.index}"


@dataclass(frozen=True)
class Machine:
    cpu: Cpu
    memory: Memory
    gpus: tuple[Gpu, ...] = ()
    """Those that CUDA shows to this process, in its order."""
    links: tuple[tuple[GpuLink, ...], ...] = ()
    """links[a][b] joins the GPUs with those indices. The diagonal means nothing."""
    driver: str | None = None
    notes: tuple[str, ...] = ()
    """Sentences on what could not be read or cannot be used."""

    def link(self, first: Gpu, second: Gpu) -> GpuLink:
        return self.links[first.index][second.index]

    def weakest_link(self, gpus: Sequence[Gpu]) -> GpuLink | None:
        return max((self.link(*pair) for pair in combinations(gpus, 2)), key=LINKS.index, default=None)

    def room(self, gpu: Gpu) -> int:
        """Returns the bytes free on a GPU. One that reports no memory is taken to share the host's."""
        return self.memory.available if gpu.memory_free is None else gpu.memory_free

    def __str__(self) -> str:
        host = f"{counted(self.cpu.usable_cores, 'core')} of {self.cpu.name}"
        host += f" with {gibibytes(self.memory.available)} of memory free"
        kinds = []
        for name in dict.fromkeys(gpu.name for gpu in self.gpus):
            free = [gpu.memory_free for gpu in self.gpus if gpu.name == name]
            amounts = ", ".join(dict.fromkeys(map(gibibytes, free)))
            kinds.append(f"{len(free)} x {name} (free: {amounts})")
        return f"{', '.join(kinds) or 'no GPU'}, and {host}"


def gibibytes(size: float | None) -> str:
    return "unknown" if size is None else f"{size / GIB:.1f} GiB"
