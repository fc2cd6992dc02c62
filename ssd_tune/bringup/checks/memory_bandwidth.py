"""Each device reads its memory nearly as fast as specified. This sets the speed of decoding."""

from ssd_tune.bringup.checks.case import Case, Findings, Floor
from ssd_tune.bringup.checks.comparison import against_specification
from ssd_tune.wording import bandwidth

FLOOR = Floor(warn=0.7, fail=0.5)
REMEDY = "Look for other processes, a low memory clock or throttling. If there is none, have the GPU tested."


def findings(case: Case) -> Findings:
    for each in case.facts.devices:
        yield against_specification(each, each.bandwidth, each.specified_bandwidth, FLOOR, bandwidth, REMEDY)
