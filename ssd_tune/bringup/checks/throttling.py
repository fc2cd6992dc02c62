"""Each device holds its clocks under load."""

from collections.abc import Iterator

from ssd_tune.bringup.checks.case import Case
from ssd_tune.bringup.facts import UnderLoad
from ssd_tune.bringup.measure.sensors import HARDWARE_SLOWDOWNS, POWER_CAP, THERMAL_CAP
from ssd_tune.bringup.record import Finding, Status
from ssd_tune.report.wording import UNKNOWN

LEAST_CLOCK, LEAST_MEMORY_CLOCK = 0.7, 0.9
LEAST_CAPPED_CLOCK = 0.5
"""A healthy GPU meets its power cap in a dense multiply, and a processor's maximum is for one core."""
THRESHOLD = (
    f"no hardware slowdown; warn at a thermal cap, or below {LEAST_CLOCK:.0%} of the top clock "
    f"({LEAST_CAPPED_CLOCK:.0%} at the power cap or on a CPU, {LEAST_MEMORY_CLOCK:.0%} for memory)"
)
REMEDY = (
    "Check the fans, the airflow, the inlet temperature and the power cables. "
    "Undo locked clocks with `nvidia-smi -i N -rgc` and `-rmc`; on a CPU, use the performance governor."
)


def findings(case: Case) -> Iterator[Finding]:
    for device in case.facts.devices:
        if device.load or device.gpu is not None:
            load = device.load or UnderLoad()
            yield Finding(device.label, _grade(load, device.gpu is None), _describe(load), THRESHOLD, REMEDY)


def _grade(load: UnderLoad, on_cpu: bool) -> Status:
    def below(clock: float | None, top: float | None, least: float) -> bool:
        return clock is not None and top is not None and clock < least * top

    reasons = load.throttle_reasons or ()
    if any(reason in HARDWARE_SLOWDOWNS for reason in reasons):
        return "fail"
    least = LEAST_CAPPED_CLOCK if on_cpu or POWER_CAP in reasons else LEAST_CLOCK
    slow_memory = below(load.memory_clock_mhz, load.max_memory_clock_mhz, LEAST_MEMORY_CLOCK)
    if THERMAL_CAP in reasons or slow_memory or below(load.clock_mhz, load.max_clock_mhz, least):
        return "warn"
    judged = load.throttle_reasons is not None or (load.clock_mhz and load.max_clock_mhz)
    return "pass" if judged else "skipped"


def _describe(load: UnderLoad) -> str:
    parts = list(load.throttle_reasons or ())
    if load.clock_mhz:
        top = f" of {load.max_clock_mhz:,.0f} MHz" if load.max_clock_mhz else " MHz, maximum unknown"
        parts.append(f"{load.clock_mhz:,.0f}{top}")
    memory, top_memory = load.memory_clock_mhz, load.max_memory_clock_mhz
    if memory and top_memory and memory < LEAST_MEMORY_CLOCK * top_memory:
        parts.append(f"memory at {memory:,.0f} of {top_memory:,.0f} MHz")
    if load.celsius is not None:
        parts.append(f"{load.celsius:.0f} °C")
    return ", ".join(parts) or (UNKNOWN if load.throttle_reasons is None else "not throttled")
