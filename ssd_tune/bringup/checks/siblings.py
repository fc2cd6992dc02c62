"""No device or link lags the others of its kind."""

from ssd_tune.bringup.checks.case import Case, Findings, Floor
from ssd_tune.bringup.checks.comparison import compare_device, compare_link

FLOOR = Floor(warn=0.9, fail=0.75)
REFERENCE = "the others' median"


def findings(case: Case) -> Findings:
    devices, links = case.facts.devices, case.facts.links
    for device in devices:
        others = [each for each in devices if each is not device]
        if found := compare_device(device, others, FLOOR, REFERENCE):
            yield found
    for link in links:
        if found := compare_link(link, [each for each in links if each is not link], REFERENCE):
            yield found
