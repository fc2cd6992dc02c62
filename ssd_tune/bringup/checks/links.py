"""Each link delivers the right data, and not absurdly slowly. Siblings and the baseline judge more finely."""

from ssd_tune.bringup.checks.case import Case, Findings
from ssd_tune.bringup.facts import LINK_NAMES, LinkFigures, LinkKind
from ssd_tune.bringup.record import CheckStatus, Finding
from ssd_tune.wording import bandwidth, duration

GPU_REMEDY = (
    "Run again with NCCL_DEBUG=INFO. Check `nvidia-smi topo -p2p r`, nvidia-fabricmanager, "
    "and that PCIe ACS and the IOMMU do not send peer traffic through the processor."
)
CPU_REMEDY = "Stop other work on these cores. A sandbox that intercepts system calls also slows this link."
_LEAST_BANDWIDTH: dict[LinkKind, float] = {"nvswitch": 50e9, "nvlink": 15e9, "socket": 1e8, "loopback": 5e7}
_LEAST_PCIE_BANDWIDTH = 2e9
_MOST_LATENCY: dict[LinkKind, float] = {"socket": 1e-3, "loopback": 10e-3}
_MOST_GPU_LATENCY = 200e-6


def findings(case: Case) -> Findings:
    for link in case.facts.links:
        least = _LEAST_BANDWIDTH.get(link.kind, _LEAST_PCIE_BANDWIDTH)
        most = _MOST_LATENCY.get(link.kind, _MOST_GPU_LATENCY)
        limits = f"warn above {duration(most)} or below {bandwidth(least)}"
        threshold = f"{LINK_NAMES[link.kind]}: right data; {limits}"
        yield Finding(link.label, *_grade(link, least, most), threshold, remedy_for(link))


def remedy_for(link: LinkFigures) -> str:
    return GPU_REMEDY if link.gpus else CPU_REMEDY


def _grade(link: LinkFigures, least: float, most: float) -> tuple[CheckStatus, str]:
    if link.error:
        return "fail", link.error
    if link.latency is None or link.bandwidth is None:
        return "skipped", link.skipped or "not measured"
    slow = link.latency > most or link.bandwidth < least
    return "warn" if slow else "pass", f"{duration(link.latency)}, {bandwidth(link.bandwidth)}"
