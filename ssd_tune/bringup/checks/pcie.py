"""Each GPU's PCIe link runs at its full generation and width. An idle one steps down, hence the load."""

from ssd_tune.bringup.checks.case import Case, Findings
from ssd_tune.bringup.facts import SensorReadings
from ssd_tune.bringup.record import CheckStatus, Finding
from ssd_tune.wording import UNKNOWN

THRESHOLD = "the most that the GPU and the system support"
REMEDY = "Reseat the card and its riser, and check that the slot has all its lanes and no limit in the BIOS."


def findings(case: Case) -> Findings:
    for device in case.facts.gpu_devices:
        yield Finding(device.label, *_grade(device.load or SensorReadings()), THRESHOLD, REMEDY)


def describe(generation: float | None, width: float | None) -> str:
    parts = [f"Gen{generation:g}" if generation else "", f"x{width:g}" if width else ""]
    return " ".join(filter(None, parts)) or UNKNOWN


def _grade(load: SensorReadings) -> tuple[CheckStatus, str]:
    value = describe(load.pcie_generation, load.pcie_width)
    pairs = (load.pcie_generation, load.max_pcie_generation), (load.pcie_width, load.max_pcie_width)
    short = [now < most for now, most in pairs if now and most]
    if any(short):
        return "fail", f"{value}, but capable of {describe(load.max_pcie_generation, load.max_pcie_width)}"
    return "pass" if short else "skipped", value
