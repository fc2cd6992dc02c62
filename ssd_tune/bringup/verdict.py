"""Sums up the checks as one status and a sentence or two."""

from collections import Counter
from collections.abc import Sequence

from ssd_runtime.hardware.machine import counted
from ssd_tune.bringup.checks.case import MACHINE
from ssd_tune.bringup.facts import Facts
from ssd_tune.bringup.record import CheckStatus, HealthCheck, worst
from ssd_tune.wording import subjects

_MOST_NAMED = 4


def overall_status(checks: Sequence[HealthCheck]) -> CheckStatus:
    return worst("pass", *(check.status for check in checks))


def verdict(checks: Sequence[HealthCheck], facts: Facts) -> str:
    counts = Counter(check.status for check in checks)
    if counts["fail"]:
        sentence = f"Not healthy: {counted(counts['fail'], 'check')} failed. {_named(checks, 'fail')}."
    elif counts["warn"]:
        sentence = f"Usable, with {counted(counts['warn'], 'warning')}. {_named(checks, 'warn')}."
    elif counts["skipped"]:
        sentence = f"Healthy: {counted(counts['pass'], 'check')} passed, with {counts['skipped']} skipped."
    else:
        sentence = f"Healthy: all {counted(counts['pass'], 'check')} passed."
    return sentence + ("" if facts.machine.gpus else " No GPU is usable, so this report is about the CPU.")


def _named(checks: Sequence[HealthCheck], status: CheckStatus) -> str:
    names = []
    for check in checks:
        if check.status == status:
            where = subjects(each.subject for each in check.findings if each.status == status)
            names.append(check.title if where == MACHINE else f"{check.title} ({where})")
    shown, more = ", ".join(names[:_MOST_NAMED]), len(names) - _MOST_NAMED
    return f"{shown} and {more} more" if more > 0 else shown
