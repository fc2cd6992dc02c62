"""No GPU is split into MIG instances."""

from ssd_tune.bringup.checks.case import Case, Findings
from ssd_tune.bringup.facts import gpu_label
from ssd_tune.bringup.record import Finding

REMEDY = (
    "An engine can use one MIG instance only, so there is no tensor parallelism and no GPU for the draft. "
    "Unless that is intended, run `nvidia-smi -i N -mig 0`."
)


def findings(case: Case) -> Findings:
    for gpu in case.facts.machine.gpus:
        value = f"on: {gpu.name}" if gpu.mig else "off"
        yield Finding(gpu_label(gpu), "warn" if gpu.mig else "pass", value, "off", REMEDY)
