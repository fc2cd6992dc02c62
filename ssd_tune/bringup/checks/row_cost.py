"""A pass over a few rows costs little more than a pass over one. Speculation gains only if this holds."""

from ssd_tune.bringup.checks.case import Case, Findings
from ssd_tune.bringup.record import Finding
from ssd_tune.wording import UNKNOWN, times

ROWS, MOST = 4, 2.0
THRESHOLD = f"{ROWS} rows cost at most {MOST:g}× one"
REMEDY = (
    "Speculation will gain little here. Run `ssd-tune search`: it tunes the tiles, and picks AR if need be."
)
BUSY_REMEDY = "Other work was running, which distorts this figure. Stop it and run again."


def findings(case: Case) -> Findings:
    for device in case.facts.devices:
        if (cost := device.row_cost(ROWS)) is None:
            yield Finding(device.label, "skipped", UNKNOWN, THRESHOLD, REMEDY)
        else:
            value = f"{ROWS} rows cost {times(cost)} one"
            remedy = BUSY_REMEDY if device.disturbed else REMEDY
            yield Finding(device.label, "pass" if cost <= MOST else "warn", value, THRESHOLD, remedy)
