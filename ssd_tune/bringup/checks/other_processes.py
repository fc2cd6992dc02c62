"""Nothing else is using the devices."""

from ssd_tune.bringup.checks.case import Case, Findings
from ssd_tune.bringup.facts import BUSY_CPU, gpu_label, is_in_use
from ssd_tune.bringup.record import CheckStatus, Finding
from ssd_tune.wording import UNKNOWN, memory, percent

REMEDY = "Stop the other work and run again: until then, this device's figures may be too low."


def findings(case: Case) -> Findings:
    busy = case.facts.cpu_busy
    status: CheckStatus = "skipped"
    if busy is not None:
        status = "warn" if busy > BUSY_CPU else "pass"
    value = UNKNOWN if busy is None else f"{percent(busy)} busy beforehand"
    yield Finding("CPU", status, value, f"at most {percent(BUSY_CPU)} busy", REMEDY)
    for gpu in case.facts.machine.gpus:
        if gpu.processes is None:
            status, value = "skipped", UNKNOWN
        elif gpu.processes:
            status, value = "warn", f"pid {', '.join(map(str, gpu.processes))}"
        elif is_in_use(gpu):
            status, value = "warn", "a process that this container cannot see"
        else:
            status, value = "pass", "none"
        if status == "warn":
            value += f", leaving {memory(gpu.memory_free)} free"
        yield Finding(gpu_label(gpu), status, value, "no other process", REMEDY)
