"""Clocks, throttling and the PCIe link, sampled while a device is under load."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import psutil
import pynvml

from ssd_kernels.system import read_system_file
from ssd_runtime.hardware.machine import Gpu
from ssd_runtime.hardware.nvml import ask, session
from ssd_tune.bringup.facts import SensorReadings
from ssd_tune.bringup.inventory import board_handle

Wait = Callable[[], bool]
"""Pauses between two samples, and tells whether the load is still on."""

POWER_CAP, THERMAL_CAP, LOCKED_CLOCKS = "power cap", "thermal cap", "clock setting"
HARDWARE_SLOWDOWNS = {
    "hardware slowdown": pynvml.nvmlClocksEventReasonHwSlowdown,
    "hardware thermal slowdown": pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "power brake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
}
_REASONS = {
    **HARDWARE_SLOWDOWNS,
    THERMAL_CAP: pynvml.nvmlClocksEventReasonSwThermalSlowdown,
    POWER_CAP: pynvml.nvmlClocksEventReasonSwPowerCap,
    LOCKED_CLOCKS: pynvml.nvmlClocksEventReasonApplicationsClocksSetting,
}


def watch_gpu(gpu: Gpu, wait: Wait) -> SensorReadings:
    with session() as problem:
        handle = None if problem else board_handle(gpu)
        samples = []
        while wait():
            samples.append(_sample(handle))

        def over(name: str, summary: Callable[[Sequence[float]], float]) -> float | None:
            readings = [reading for sample in samples if (reading := sample[name]) is not None]
            return summary(readings) if readings else None

        masks = [sample["reasons"] for sample in samples if sample["reasons"] is not None]
        reasons = tuple(name for name, bit in _REASONS.items() if any(bit & (mask or 0) for mask in masks))
        milliwatts = over("milliwatts", max)
        return SensorReadings(
            clock_mhz=over("clock", median),
            max_clock_mhz=ask(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM),
            memory_clock_mhz=over("memory_clock", median),
            max_memory_clock_mhz=ask(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_MEM),
            celsius=over("celsius", max),
            watts=None if milliwatts is None else milliwatts / 1000,
            throttle_reasons=reasons if masks else None,
            pcie_generation=over("generation", max),
            max_pcie_generation=ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle),
            pcie_width=over("width", max),
            max_pcie_width=ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle),
        )


def _sample(handle: object) -> dict[str, int | None]:
    reasons = ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    if reasons is None:  # drivers before 535 know it under its old name only
        reasons = ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    return {
        "reasons": reasons,
        "clock": ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
        "memory_clock": ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
        "celsius": ask(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        "milliwatts": ask(pynvml.nvmlDeviceGetPowerUsage, handle),
        "generation": ask(pynvml.nvmlDeviceGetCurrPcieLinkGeneration, handle),
        "width": ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
    }


def watch_cores(cores: Sequence[int], wait: Wait) -> SensorReadings:
    events_before, clocks = _thermal_events(cores), []
    while wait():
        clocks += _core_clocks(cores)
    events = _thermal_events(cores)
    reasons = () if events == events_before else (THERMAL_CAP,)
    return SensorReadings(
        clock_mhz=median(now for now, _ in clocks) if clocks else None,
        max_clock_mhz=max((highest for _, highest in clocks), default=None) or None,
        throttle_reasons=None if events is None else reasons,
    )


def _core_clocks(cores: Sequence[int]) -> list[tuple[float, float]]:
    """Returns each core's clock and its maximum, which is zero where unknown."""
    try:
        clocks = psutil.cpu_freq(percpu=True)
    except (AttributeError, NotImplementedError, OSError):  # not on every system
        return []
    return [(each.current, each.max) for core, each in enumerate(clocks) if core in cores and each.current]


def _thermal_events(cores: Sequence[int]) -> int | None:
    system = Path("/sys/devices/system/cpu")
    counts = [read_system_file(system / f"cpu{core}/thermal_throttle/core_throttle_count") for core in cores]
    return sum(map(int, counts)) if all(count.isdigit() for count in counts) else None
