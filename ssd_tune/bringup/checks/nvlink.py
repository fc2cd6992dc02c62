"""No NVLink is down.

A card reports the ports that no bridge joins as inactive too, so only its siblings can prove a link dead.
"""

import re

from ssd_runtime.hardware.machine import Gpu
from ssd_tune.bringup.checks.case import Case, Findings
from ssd_tune.bringup.facts import GpuHealth, gpu_label
from ssd_tune.bringup.record import CheckStatus, Finding
from ssd_tune.wording import runs

THRESHOLD = "all up; fail with fewer than a sibling"
REMEDY = (
    "Read `nvidia-smi nvlink -s` and the Xid lines of `dmesg`, and check that nvidia-fabricmanager runs. "
    "If a reboot does not bring the link up, reseat the bridge or have the board serviced."
)
_ON_BASEBOARD = re.compile(r"SXM|HBM3|\b(H200|B200)\b(?! NVL)")  # modules, which are always linked


def findings(case: Case) -> Findings:
    for gpu, health in case.facts.gpu_health:
        alike = case.facts.nvlinks_up(gpu.name)
        yield Finding(gpu_label(gpu), *_grade(gpu, health, alike), THRESHOLD, REMEDY)


def _grade(gpu: Gpu, health: GpuHealth, alike: list[int]) -> tuple[CheckStatus, str]:
    up, down = health.nvlinks_up, health.nvlinks_down
    if gpu.mig:
        return "skipped", "not used under MIG"
    if up is None:
        return "skipped", "unknown, or this GPU has none"
    value = f"{up} of {up + len(down)} up" + (f"; down: link {runs(down)}" if up and down else "")
    on_baseboard = bool(_ON_BASEBOARD.search(gpu.name))
    if up < max(alike):
        return "fail" if up or on_baseboard else "warn", value
    if not up and not (on_baseboard and len(alike) > 1):
        return "skipped", f"{value}: not joined to another GPU"
    return "warn" if down else "pass", value
