"""Runs the checks and sums them up. Each check is a module with `findings(case)`, and a title here.

A check that yields nothing, such as a GPU's on a machine with none, is left out of the report.
"""

from collections import Counter
from collections.abc import Sequence
from importlib import import_module

from ssd_runtime.wording import counted
from ssd_tune.bringup.checks.case import MACHINE, Case
from ssd_tune.bringup.facts import Facts
from ssd_tune.bringup.record import CheckStatus, HealthCheck, worst_status
from ssd_tune.wording import subjects

_MOST_NAMED = 4
CHECKS = {
    "driver": "NVIDIA driver",
    "gpu_count": "GPU count",
    "vector_instructions": "Vector instructions",
    "container": "Container limits",
    "other_processes": "Other processes",
    "mig": "MIG",
    "power_limit": "Power limit",
    "ecc": "ECC errors",
    "remapped_rows": "Remapped rows",
    "nvlink": "NVLink",
    "completion": "Runs to the end",
    "kernels": "Kernels against the reference",
    "selftest": "GPU self-test",
    "throttling": "Clocks under load",
    "pcie": "PCIe under load",
    "memory_bandwidth": "Memory bandwidth",
    "matrix_throughput": "Matrix throughput",
    "row_cost": "Cost of more rows",
    "links": "Links",
    "siblings": "Against its siblings",
    "baseline": "Against the baseline",
}


def run_checks(case: Case) -> tuple[HealthCheck, ...]:
    checks = []
    for name, title in CHECKS.items():
        if findings := tuple(import_module(f"{__name__}.{name}").findings(case)):
            status = worst_status(*(finding.status for finding in findings))
            checks.append(HealthCheck(name, title, status, findings))
    return tuple(checks)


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
