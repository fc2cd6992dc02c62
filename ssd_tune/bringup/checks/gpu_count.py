"""Every GPU that should be here answers."""

from ssd_runtime.wording import counted
from ssd_tune.bringup.checks.case import MACHINE, Case, Findings
from ssd_tune.bringup.record import CheckStatus, Finding

REMEDY = (
    "Compare `nvidia-smi -L` with `lspci -d 10de:`, and check CUDA_VISIBLE_DEVICES and the container's GPUs. "
    "If `dmesg` shows Xid 79, the GPU has fallen off the bus: power-cycle the machine, then reseat it."
)


def findings(case: Case) -> Findings:
    facts, expected = case.facts, case.expected_gpus
    gpus = facts.machine.gpus
    for index in facts.driver.lost:
        yield Finding(f"GPU {index}", "fail", "does not answer", "answers NVML", REMEDY)
    value = f"{counted(len(gpus), 'GPU')} usable"
    if facts.driver.boards > len(gpus):
        value += f", of {facts.driver.boards} that the driver counts"
    if expected is not None:
        status: CheckStatus = "pass"
        if len(gpus) != expected:
            status = "fail" if len(gpus) < expected else "warn"
        yield Finding(MACHINE, status, value, f"{expected}, from expect.gpus", REMEDY)
    elif facts.driver.boards:
        yield Finding(MACHINE, "pass" if gpus else "warn", value, "at least 1; expect.gpus sets it", REMEDY)
