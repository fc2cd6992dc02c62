"""What was read from a machine and measured on it, before any judgement. None means unknown."""

from dataclasses import dataclass, field
from typing import Literal

from ssd_runtime.hardware.machine import Gpu, GpuLink, Machine

FREE_ROW_COST = 1.25
"""Rows are free while a pass over them takes at most this many times a pass over one."""
BUSY_CPU = 0.25
"""With more of their time taken by others, cores count as disturbed."""

LinkKind = GpuLink | Literal["host", "socket", "loopback"]
LINK_NAMES: dict[LinkKind, str] = {
    "nvswitch": "NVSwitch",
    "nvlink": "NVLink",
    "pcie-switch": "PCIe switch",
    "pcie-host": "PCIe host bridge",
    "pcie-socket": "PCIe across sockets",
    "unknown": "unknown",
    "host": "copy from the host",
    "socket": "Unix socket",
    "loopback": "gloo on loopback",
}


def gpu_label(gpu: Gpu) -> str:
    """Returns "GPU N" with nvidia-smi's number, which is the one that a technician looks for."""
    return f"GPU {gpu.nvml_index}"


def is_in_use(gpu: Gpu) -> bool:
    """Returns whether another process uses the GPU. In a container, only the memory it holds may show."""
    held = gpu.memory_total and gpu.memory_free is not None and gpu.memory_free < 0.8 * gpu.memory_total
    return bool(gpu.processes or held)


@dataclass(frozen=True)
class Driver:
    state: Literal["ready", "absent", "not_loaded", "broken"]
    error: str | None = None
    cuda: str | None = None
    """The newest CUDA release that it supports."""
    boards: int = 0
    """GPUs that it counts, whether or not this process may use them."""
    lost: tuple[int, ...] = ()
    """Those among them that no longer answer."""
    on_bus: int | None = None
    """NVIDIA GPUs on the PCI bus, with or without a driver."""


@dataclass(frozen=True)
class RemappedRows:
    correctable: int
    uncorrectable: int
    pending: bool
    failed: bool


@dataclass(frozen=True)
class GpuHealth:
    """A GPU's state from NVML. It is read after the load, so that the error counts include the load's."""

    bus: str | None = None
    vbios: str | None = None
    power_limit_watts: float | None = None
    default_power_limit_watts: float | None = None
    ecc_enabled: bool | None = None
    ecc_corrected: int | None = None
    """Since the driver was loaded, like `ecc_uncorrected`."""
    ecc_uncorrected: int | None = None
    ecc_uncorrected_ever: int | None = None
    remapped_rows: RemappedRows | None = None
    nvlinks_up: int | None = None
    nvlinks_down: tuple[int, ...] = ()


@dataclass(frozen=True)
class SensorReadings:
    """Sampled while the device multiplied matrices. Clocks are medians, and the rest are peaks."""

    clock_mhz: float | None = None
    max_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    max_memory_clock_mhz: float | None = None
    celsius: float | None = None
    watts: float | None = None
    throttle_reasons: tuple[str, ...] | None = None
    pcie_generation: float | None = None
    max_pcie_generation: float | None = None
    pcie_width: float | None = None
    max_pcie_width: float | None = None


@dataclass(frozen=True)
class CorrectnessResult:
    """One kernel against the reference, or one part of the GPU self-test."""

    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class DeviceFigures:
    """The measurements of one device. One that fails part of the way keeps its figures until then."""

    label: str
    kind: str
    """Equal for devices that should be equally fast."""
    gpu: int | None = None
    """Its place in `Machine.gpus`; None for a set of cores."""
    cores: int = 0
    disturbed: bool = False
    """Whether something else was using it, so that its figures may be low."""
    specified_bandwidth: float | None = None
    specified_flops: float | None = None
    bandwidth: float | None = None
    """Bytes read per second."""
    flops: float | None = None
    row_seconds: dict[int, float] = field(default_factory=dict)
    """Row count -> the time of one linear layer."""
    kernels: tuple[CorrectnessResult, ...] = ()
    selftest: tuple[CorrectnessResult, ...] = ()
    load: SensorReadings | None = None
    skipped: str | None = None
    """Why it was not measured."""
    error: str | None = None
    """How it failed or hung."""

    def row_cost(self, rows: int) -> float | None:
        """Returns the time of a pass over `rows` rows, divided by that of a pass over one."""
        one, several = self.row_seconds.get(1), self.row_seconds.get(rows)
        return several / one if one and several else None

    @property
    def free_tokens(self) -> int | None:
        """The most drafted tokens that a verify checks within `FREE_ROW_COST`, or None if not measured."""
        free = None
        for rows in sorted(self.row_seconds):
            if (self.row_cost(rows) or 0) > FREE_ROW_COST:
                break
            free = rows - 1
        return free


@dataclass(frozen=True)
class LinkFigures:
    label: str
    kind: LinkKind
    """For a group of GPUs, its weakest link."""
    gpus: tuple[int, ...] = ()
    """Places in `Machine.gpus`."""
    disturbed: bool = False
    latency: float | None = None
    """Seconds for one small message."""
    bandwidth: float | None = None
    """Bytes per second into one end."""
    all_reduce: float | None = None
    """Seconds to sum the partial results of one layer in a verify. Only ranks do that."""
    skipped: str | None = None
    error: str | None = None

    @property
    def peers(self) -> tuple[LinkKind, int]:
        """A key that is equal for links that should be equally fast."""
        return self.kind, len(self.gpus)


@dataclass(frozen=True)
class Facts:
    hostname: str
    machine: Machine
    software: dict[str, str | None]
    driver: Driver
    shared_memory: int | None = None
    """The size of /dev/shm."""
    cpu_busy: float | None = None
    """The share of our cores' time that others were using before the measurements."""
    health: tuple[GpuHealth, ...] = ()
    """In the order of `machine.gpus`."""
    devices: tuple[DeviceFigures, ...] = ()
    links: tuple[LinkFigures, ...] = ()

    @property
    def gpu_health(self) -> list[tuple[Gpu, GpuHealth]]:
        return list(zip(self.machine.gpus, self.health, strict=False))

    @property
    def gpu_devices(self) -> list[DeviceFigures]:
        return [device for device in self.devices if device.gpu is not None]

    def nvlinks_up(self, name: str) -> list[int]:
        return [health.nvlinks_up or 0 for gpu, health in self.gpu_health if gpu.name == name]
