"""With level=full, each GPU passes the whole self-test."""

from collections.abc import Iterator

from ssd_tune.bringup.checks.case import Case
from ssd_tune.bringup.checks.kernels import REMEDY, tally
from ssd_tune.bringup.record import Finding

THRESHOLD = "every part passes"


def findings(case: Case) -> Iterator[Finding]:
    for device in case.facts.devices:
        if device.gpu is not None and case.level == "full":
            yield Finding(device.label, *tally(device.selftest), THRESHOLD, REMEDY)
        elif device.gpu is not None:
            yield Finding(device.label, "skipped", "needs level=full", THRESHOLD, "Run with `level=full`.")
