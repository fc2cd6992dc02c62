"""Every kernel gives the reference's result on each device."""

from collections.abc import Sequence

from ssd_tune.bringup.checks.case import Case, Findings
from ssd_tune.bringup.facts import CorrectnessResult
from ssd_tune.bringup.record import CheckStatus, Finding

THRESHOLD = "each within its tolerance"
REMEDY = (
    "Do not serve from this device. If its siblings pass, suspect the hardware; "
    "if they fail too, file a bug with bringup.json."
)


def findings(case: Case) -> Findings:
    for device in case.facts.devices:
        if device.kernels or device.gpu is not None:
            yield Finding(device.label, *tally(device.kernels), THRESHOLD, REMEDY)


def tally(trials: Sequence[CorrectnessResult]) -> tuple[CheckStatus, str]:
    if not trials:
        return "skipped", "not run"
    if failed := [f"{trial.name} ({trial.detail})" for trial in trials if not trial.passed]:
        return "fail", f"{len(failed)} of {len(trials)} failed: {'; '.join(failed)}"
    return "pass", f"all {len(trials)} passed"
