"""One module for each check, and its title. A module holds `findings(case) -> Iterator[Finding]`.

A check that yields nothing, such as a GPU's on a machine with none, is left out of the report.
"""

from importlib import import_module

from ssd_tune.bringup.checks.case import Case
from ssd_tune.bringup.record import HealthCheck, worst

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
            status = worst(*(finding.status for finding in findings))
            checks.append(HealthCheck(name, title, status, findings))
    return tuple(checks)
