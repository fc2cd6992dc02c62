"""No GPU has had its power limit lowered."""

from ssd_tune.bringup.checks.case import Case, Findings
from ssd_tune.bringup.facts import gpu_label
from ssd_tune.bringup.record import CheckStatus, Finding
from ssd_tune.wording import UNKNOWN

LEAST = 0.95
THRESHOLD = f"at least {LEAST:.0%} of its default"
REMEDY = "Unless the lower limit is intended, restore it with `nvidia-smi -i N -pl WATTS`."


def findings(case: Case) -> Findings:
    for gpu, health in case.facts.gpu_health:
        limit, default = health.power_limit_watts, health.default_power_limit_watts
        status: CheckStatus
        if limit is None or not default:
            status, value = "skipped", UNKNOWN
        else:
            status, value = "pass" if limit >= LEAST * default else "warn", f"{limit:.0f} of {default:.0f} W"
        yield Finding(gpu_label(gpu), status, value, THRESHOLD, REMEDY)
