"""Each GPU has replaced its bad memory rows, and has not had to replace many."""

from ssd_tune.bringup.checks.case import Case, Findings
from ssd_tune.bringup.facts import RemappedRows, gpu_label
from ssd_tune.bringup.record import CheckStatus, Finding
from ssd_tune.wording import UNKNOWN

MANY = 8
THRESHOLD = f"none pending or failed; warn from {MANY} uncorrectable"
REMEDY = (
    "A pending remap takes effect after `nvidia-smi -i N -r` or a reboot. "
    "If one has failed, or their number keeps rising, have the GPU replaced."
)


def findings(case: Case) -> Findings:
    for gpu, health in case.facts.gpu_health:
        yield Finding(gpu_label(gpu), *_grade(health.remapped_rows), THRESHOLD, REMEDY)


def _grade(rows: RemappedRows | None) -> tuple[CheckStatus, str]:
    if rows is None:
        return "skipped", UNKNOWN
    value = f"{rows.uncorrectable} uncorrectable, {rows.correctable} correctable"
    if rows.failed or rows.pending:
        return "fail", f"a remap {'has failed' if rows.failed else 'is pending'}; {value}"
    return "warn" if rows.uncorrectable >= MANY else "pass", value
