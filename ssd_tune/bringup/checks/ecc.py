"""No GPU's memory has given errors since the driver was loaded."""

from ssd_tune.bringup.checks.case import Case, Findings
from ssd_tune.bringup.facts import GpuHealth, gpu_label
from ssd_tune.bringup.record import CheckStatus, Finding
from ssd_tune.wording import UNKNOWN, known

MOST_CORRECTED = 100
THRESHOLD = f"none uncorrected; warn above {MOST_CORRECTED} corrected"
REMEDY = "Drain the node and reset the GPU with `nvidia-smi -i N -r`. If errors come back, have it replaced."


def findings(case: Case) -> Findings:
    for gpu, health in case.facts.gpu_health:
        yield Finding(gpu_label(gpu), *_grade(health), THRESHOLD, REMEDY)


def _grade(health: GpuHealth) -> tuple[CheckStatus, str]:
    if health.ecc_enabled is False:
        return "skipped", "ECC is off, so errors are not counted"
    if health.ecc_uncorrected is None:
        return "skipped", UNKNOWN
    value = f"{health.ecc_uncorrected} uncorrected, {known(health.ecc_corrected)} corrected"
    if health.ecc_uncorrected:
        return "fail", value
    return "warn" if (health.ecc_corrected or 0) > MOST_CORRECTED else "pass", value
