"""Grades a measured speed against the maker's figure."""

from collections.abc import Callable

from ssd_tune.bringup.checks.case import Floor
from ssd_tune.bringup.facts import DeviceFigures
from ssd_tune.bringup.record import Finding
from ssd_tune.wording import percent


def against_specification(
    device: DeviceFigures,
    measured: float | None,
    specified: float | None,
    floor: Floor,
    show: Callable[[float | None], str],
    remedy: str,
) -> Finding:
    if not specified:
        advice = "Compare with a good machine of this kind: `baseline=FILE`."
        return Finding(device.label, "skipped", show(measured), "no specification is known", advice)
    threshold = floor.of(show(specified))
    if measured is None:
        return Finding(device.label, "skipped", show(measured), threshold, remedy)
    share = measured / specified
    value = f"{show(measured)} ({percent(share)})"
    return Finding(device.label, floor.grade(share, device.disturbed), value, threshold, remedy)
