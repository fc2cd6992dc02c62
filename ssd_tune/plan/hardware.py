"""The `hardware` group: this machine, or a described one."""

from dataclasses import dataclass

from ssd_runtime.errors import InputError
from ssd_runtime.hardware.machine import GIB, Cpu, Gpu, GpuLink, Machine, Memory
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.validation import check_number
from ssd_tune.plan.calibration import KERNELS, fit_for
from ssd_tune.plan.figures import Figures
from ssd_tune.plan.sheets import gpu_sheet

MOST_GPUS = 16
_RATES = ("gpu_gb_per_s", "gpu_tflops", "link_gb_per_s", "link_latency_us")


@dataclass(frozen=True, kw_only=True)
class HardwareSettings:
    probe: bool = False
    """Plan for this machine as it is now, in place of a description."""
    gpu: str | None = None
    """The GPUs' name, as nvidia-smi gives it."""
    gpus: int | None = None
    """How many there are."""
    gpu_memory_gib: float | None = None
    """The memory of each. By default, that of a listed GPU."""
    gpu_gb_per_s: float | None = None
    """Its memory bandwidth, as the maker states it. By default, that of a listed GPU."""
    gpu_tflops: float | None = None
    """Its dense 16-bit arithmetic, likewise."""
    link: GpuLink | None = None
    """What joins them."""
    link_gb_per_s: float | None = None
    """What one GPU receives in a large all-gather: the busbw of nccl-tests."""
    link_latency_us: float | None = None
    """The time of a small all-gather."""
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

    def figures(self) -> Figures:
        """Returns what kernels reach of the rates that are stated here."""
        for name in (name for name in _RATES if getattr(self, name) is not None):
            check_number(f"hardware.{name}", getattr(self, name), 1e-3, 1e9)
            if not self.gpus:
                raise InputError(f"hardware.{name} is of GPUs, and the machine has none.", f"hardware.{name}")
        if (self.gpu_gb_per_s is None) != (self.gpu_tflops is None) and not gpu_sheet(self.gpu or ""):
            raise InputError(
                f"{self.gpu or 'The GPU'} is not listed. State both hardware.gpu_gb_per_s and "
                "hardware.gpu_tflops.",
                "hardware",
            )
        fit = fit_for(self.gpu or "", KERNELS)
        return Figures(
            gpu_bandwidth=self.gpu_gb_per_s and self.gpu_gb_per_s * 1e9 * fit.bandwidth_share,
            gpu_flops=self.gpu_tflops and self.gpu_tflops * 1e12 * fit.flops_share,
            all_reduce_seconds=self.link_latency_us and self.link_latency_us * 1e-6,
            link_bandwidth=self.link_gb_per_s and self.link_gb_per_s * 1e9,
        )

    def _described(self) -> Machine:
        count = self.gpus or 0
        count_is_missing = self.gpus is None and self.gpu is not None
        check_number("hardware.gpus", count, 1 if count_is_missing else 0, MOST_GPUS)
        check_number("hardware.cores", self.cores, 1, 4096, whole=True)
        check_number("hardware.memory_gib", self.memory_gib, 0, 2**20, above=True)
        sheet, memory = gpu_sheet(self.gpu or ""), self.gpu_memory_gib
        if memory is None and sheet:
            memory = sheet.memory_gib
        if count and memory is None:
            raise InputError(
                f"{self.gpu or 'The GPU'} is not listed. State hardware.gpu_memory_gib, and for a speed "
                "hardware.gpu_gb_per_s and hardware.gpu_tflops.",
                "hardware.gpu_memory_gib",
            )
        if count:
            check_number("hardware.gpu_memory_gib", memory, 0, 2**20, above=True)
        cores = self.cores or 1
        host, each = int((self.memory_gib or 0) * GIB), int((memory or 0) * GIB)
        return Machine(
            cpu=Cpu("a described processor", "unknown", (), tuple(range(cores)), cores),
            memory=Memory(host, host),
            gpus=tuple(Gpu(n, f"GPU-{n}", self.gpu or "unknown", each, each, n) for n in range(count)),
            links=((self.link or "unknown",) * count,) * count,
        )
