"""With level=full, each GPU passes the whole self-test."""

from ssd_tune.bringup.checks.case import Case, Findings
from ssd_tune.bringup.checks.kernels import REMEDY, tally
from ssd_tune.bringup.record import Finding

THRESHOLD = "every part passes"


def findings(case: Case) -> Findings:
    for device in case.facts.gpu_devices:
        if case.level == "full":
            yield Finding(device.label, *tally(device.selftest), THRESHOLD, REMEDY)
        else:
            yield Finding(device.label, "skipped", "needs level=full", THRESHOLD, "Run with `level=full`.")
