"""Each device holds its clocks under load."""

from ssd_tune.bringup.checks.case import Case, Findings
from ssd_tune.bringup.facts import SensorReadings
from ssd_tune.bringup.measure.sensors import HARDWARE_SLOWDOWNS, POWER_CAP, THERMAL_CAP
from ssd_tune.bringup.record import CheckStatus, Finding
from ssd_tune.wording import UNKNOWN, whole

LEAST_CLOCK, LEAST_MEMORY_CLOCK = 0.7, 0.9
LEAST_CAPPED_CLOCK = 0.5
"""For a GPU at its power cap, as is normal in a dense multiply, and a CPU, whose top clock is one core's."""
GPU_REMEDY = (
    "Check the fans, the airflow, the inlet temperature and the power cables. "
    "Undo locked clocks with `nvidia-smi -i N -rgc` and `-rmc`."
)
CPU_REMEDY = "Check the cooling, and select the performance governor."


def findings(case: Case) -> Findings:
    for device in case.facts.devices:
        on_gpu, load = device.gpu is not None, device.load or SensorReadings()
        if on_gpu or device.load:
            capped = not on_gpu or POWER_CAP in (load.throttle_reasons or ())
            least = LEAST_CAPPED_CLOCK if capped else LEAST_CLOCK
            threshold = f"warn if hot, or below {least:.0%} of the top clock"
            if on_gpu:
                threshold = f"no hardware slowdown; {threshold}"
            remedy = GPU_REMEDY if on_gpu else CPU_REMEDY
            yield Finding(device.label, _grade(load, least), _describe(load), threshold, remedy)


def _below(clock: float | None, top: float | None, least: float) -> bool:
    return clock is not None and top is not None and clock < least * top


def _slow_memory(load: SensorReadings) -> bool:
    return _below(load.memory_clock_mhz, load.max_memory_clock_mhz, LEAST_MEMORY_CLOCK)


def _grade(load: SensorReadings, least: float) -> CheckStatus:
    reasons = load.throttle_reasons or ()
    if any(reason in HARDWARE_SLOWDOWNS for reason in reasons):
        return "fail"
    if THERMAL_CAP in reasons or _slow_memory(load) or _below(load.clock_mhz, load.max_clock_mhz, least):
        return "warn"
    was_read = load.throttle_reasons is not None or (load.clock_mhz and load.max_clock_mhz)
    return "pass" if was_read else "skipped"


def _describe(load: SensorReadings) -> str:
    parts = list(load.throttle_reasons or ())
    if load.clock_mhz:
        top = f" of {whole(load.max_clock_mhz)}" if load.max_clock_mhz else ", top clock unknown"
        parts.append(f"{whole(load.clock_mhz)} MHz{top}")
    if _slow_memory(load):
        clock, top = whole(load.memory_clock_mhz), whole(load.max_memory_clock_mhz)
        parts.append(f"memory at {clock} MHz of {top} (below {LEAST_MEMORY_CLOCK:.0%})")
    if load.celsius is not None:
        parts.append(whole(load.celsius, "°C"))
    return ", ".join(parts) or (UNKNOWN if load.throttle_reasons is None else "not throttled")
