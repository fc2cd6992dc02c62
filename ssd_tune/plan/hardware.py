"""The `hardware` group: this machine, or a described one."""

from dataclasses import dataclass

from ssd_runtime.errors import InputError
from ssd_runtime.hardware.machine import GIB, Cpu, Gpu, GpuLink, Machine, Memory
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.validation import check_number

MOST_GPUS = 16


@dataclass(frozen=True, kw_only=True)
class HardwareSettings:
    probe: bool = False
    """Plan for this machine as it is now, in place of a description."""
    gpu: str | None = None
    """The GPUs' name, as nvidia-smi gives it."""
    gpus: int | None = None
    """How many there are."""
    gpu_memory_gib: float | None = None
    """The memory of each."""
    link: GpuLink | None = None
    """What joins them."""
    cores: int | None = None
    """The host's physical cores."""
    memory_gib: float | None = None
    """The host's memory."""
    name: str | None = None
    """What the plan calls the machine. By default, the preset's name."""

    def machine(self) -> Machine:
        given = [
            key for key, value in vars(self).items() if value is not None and key not in ("probe", "name")
        ]
        if self.probe and given:
            raise InputError(
                f"hardware.{given[0]} describes a machine, but hardware={self.name} reads this one. Start "
                "from a described machine, such as hardware=8xh100.",
                "hardware",
            )
        return probe_machine() if self.probe else self._described()

    def _described(self) -> Machine:
        count = self.gpus or 0
        count_is_missing = self.gpus is None and self.gpu is not None
        check_number("hardware.gpus", count, 1 if count_is_missing else 0, MOST_GPUS)
        check_number("hardware.cores", self.cores, 1, 4096, whole=True)
        check_number("hardware.memory_gib", self.memory_gib, 0, 2**20, above=True)
        if count:
            check_number("hardware.gpu_memory_gib", self.gpu_memory_gib, 0, 2**20, above=True)
        cores = self.cores or 1
        host, each = int((self.memory_gib or 0) * GIB), int((self.gpu_memory_gib or 0) * GIB)
        return Machine(
            cpu=Cpu("a described processor", "unknown", (), tuple(range(cores)), cores),
            memory=Memory(host, host),
            gpus=tuple(Gpu(n, f"GPU-{n}", self.gpu or "unknown", each, each, n) for n in range(count)),
            links=((self.link or "unknown",) * count,) * count,
        )
