"""Grades a device or a link against its maker's figure, or the median of others that should be as fast."""

from collections.abc import Callable, Iterable, Sequence
from statistics import median

from ssd_tune.bringup.checks.case import Floor
from ssd_tune.bringup.checks.links import remedy_for
from ssd_tune.bringup.facts import DeviceFigures, LinkFigures
from ssd_tune.bringup.record import Finding
from ssd_tune.wording import percent

LINK_FLOOR = Floor(warn=0.7, fail=0.5)
DEVICE_REMEDY = (
    "Ranks wait for the slowest. Compare its clocks, power limit and cooling (for a CPU, its memory modules) "
    "with a good one's. If they match and it lags again, have it tested."
)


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


def compare_device(
    device: DeviceFigures, others: Sequence[DeviceFigures], floor: Floor, reference: str
) -> Finding | None:
    """Grades a device against undisturbed others of its kind. None if they have no figure in common."""
    alike = [other for other in others if other.kind == device.kind and not other.disturbed]
    shares = {
        "bandwidth": _share(device.bandwidth, (other.bandwidth for other in alike)),
        "matrix": _share(device.flops, (other.flops for other in alike)),
    }
    return _finding(device, shares, floor, reference, DEVICE_REMEDY)


def compare_link(link: LinkFigures, others: Sequence[LinkFigures], reference: str) -> Finding | None:
    alike = (other.bandwidth for other in others if other.peers == link.peers and not other.disturbed)
    shares = {"bandwidth": _share(link.bandwidth, alike)}
    return _finding(link, shares, LINK_FLOOR, reference, remedy_for(link))


def _share(figure: float | None, others: Iterable[float | None]) -> float | None:
    usable = [other for other in others if other and other > 0]
    return figure / median(usable) if figure and usable else None


def _finding(
    subject: DeviceFigures | LinkFigures,
    shares: dict[str, float | None],
    floor: Floor,
    reference: str,
    remedy: str,
) -> Finding | None:
    found = {name: share for name, share in shares.items() if share is not None}
    if not found:
        return None
    # Links between processes on the CPU vary too much with the scheduler to fail a machine.
    lenient = subject.disturbed or (isinstance(subject, LinkFigures) and not subject.gpus)
    value = ", ".join(f"{name} {percent(share)}" for name, share in found.items())
    status = floor.grade(min(found.values()), lenient)
    return Finding(subject.label, status, value, floor.of(reference), remedy)
