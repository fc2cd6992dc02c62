"""Each device multiplies at a fair share of its specified rate. This sets the speed of prefill."""

from ssd_tune.bringup.checks.case import Case, Findings, Floor
from ssd_tune.bringup.checks.comparison import against_specification
from ssd_tune.wording import flops_text

FLOOR = Floor(warn=0.45, fail=0.25)  # specifications assume a clock that the power cap does not allow
REMEDY = "Look for other processes, a low power limit or throttling. If there is none, have the GPU tested."


def findings(case: Case) -> Findings:
    for each in case.facts.devices:
        yield against_specification(each, each.flops, each.specified_flops, FLOOR, flops_text, REMEDY)
