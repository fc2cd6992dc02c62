"""Each device got through its measurements without an error or a hang."""

from ssd_tune.bringup.checks.case import Case, Findings
from ssd_tune.bringup.record import Finding

THRESHOLD = "no error and no hang"
GPU_REMEDY = (
    "If the error names software, install a CUDA build of torch that this driver supports. Otherwise read "
    "the Xid lines of `dmesg`, reset the GPU and run again; a GPU that fails twice needs service."
)
CPU_REMEDY = "The CPU kernels need a C compiler and about 2 GiB of free memory. Fix what the error names."


def findings(case: Case) -> Findings:
    for device in case.facts.devices:
        remedy = CPU_REMEDY if device.gpu is None else GPU_REMEDY
        if device.error:
            yield Finding(device.label, "fail", device.error, THRESHOLD, remedy)
        elif device.skipped:
            remedy = "Free its memory and run again."
            yield Finding(device.label, "skipped", device.skipped, THRESHOLD, remedy)
        else:
            yield Finding(device.label, "pass", "finished", THRESHOLD, remedy)
