"""A container leaves enough cores and shared memory for the GPUs that it holds."""

from ssd_runtime.hardware.machine import GIB
from ssd_runtime.wording import counted
from ssd_tune.bringup.checks.case import MACHINE, Case, Findings
from ssd_tune.bringup.record import CheckStatus, Finding
from ssd_tune.wording import memory


def findings(case: Case) -> Findings:
    machine, shared = case.facts.machine, case.facts.shared_memory
    cpu, needed = machine.cpu, max(2, len(machine.gpus))
    quota = "" if cpu.quota is None else f", under a quota of {cpu.quota:g}"
    yield Finding(
        "CPU",
        "pass" if cpu.usable_cores >= needed else "warn",
        counted(cpu.usable_cores, "usable core") + quota,
        f"at least {needed}: one for each GPU, and two for SSD",
        "Give the container more cores. Processes that share one keep each other, and their GPUs, waiting.",
    )
    if len(machine.gpus) > 1:
        status: CheckStatus = "skipped"
        if shared is not None:
            status = "pass" if shared >= GIB else "warn"
        remedy = "NCCL needs shared memory: start the container with `--shm-size=8g` or `--ipc=host`."
        yield Finding(MACHINE, status, f"/dev/shm: {memory(shared)}", "at least 1 GiB", remedy)
