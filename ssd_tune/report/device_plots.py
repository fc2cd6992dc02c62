"""The figures of a bring-up."""

from collections.abc import Callable, Mapping, Sequence

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from ssd_tune.bringup.facts import FREE_ROW_COST, DeviceFigures
from ssd_tune.bringup.record import CheckStatus
from ssd_tune.report import figures
from ssd_tune.wording import bandwidth, flops_text, subjects

_COLOURS: dict[CheckStatus, str] = {"fail": figures.RED, "warn": figures.ORANGE}
_HIGHEST_COST = 4.0


def memory_bandwidth(devices: Sequence[DeviceFigures], statuses: Mapping[str, CheckStatus]) -> Markup | None:
    rows = [(each.label, each.bandwidth, each.specified_bandwidth) for each in devices]
    return _against_specification("Memory bandwidth of each device", rows, statuses, bandwidth)


def matrix_throughput(devices: Sequence[DeviceFigures], statuses: Mapping[str, CheckStatus]) -> Markup | None:
    rows = [(each.label, each.flops, each.specified_flops) for each in devices]
    return _against_specification("Matrix throughput of each device", rows, statuses, flops_text)


def _against_specification(
    description: str,
    rows: Sequence[tuple[str, float | None, float | None]],
    statuses: Mapping[str, CheckStatus],
    show: Callable[[float | None], str],
) -> Markup | None:
    longest = max((figure or 0 for _, *pair in rows for figure in pair), default=0)

    def paint(axes: Axes) -> None:
        for place, (name, measured, specified) in enumerate(rows):
            if specified:
                axes.barh(place, specified, 0.62, color=figures.RULE)
            colour = _COLOURS.get(statuses.get(name, "pass"), figures.BLUE)
            axes.barh(place, measured or 0, 0.62, color=colour)
            axes.text(longest * 1.03, place, show(measured), va="center")
        figures.name_bars(axes, [name for name, _, _ in rows])
        axes.set(xlim=(0, longest * 1.36), xticks=[])
        axes.spines["bottom"].set_visible(False)

    return figures.draw(description, paint, height=0.2 + 0.25 * len(rows)) if longest else None


def row_cost(devices: Sequence[DeviceFigures]) -> Markup | None:
    """Draws time against row count. Devices of one kind share a colour, so that an outlier stands out."""
    timed = [device for device in devices if device.row_cost(1)]
    kinds = list(dict.fromkeys(device.kind for device in timed))

    def paint(axes: Axes) -> None:
        axes.axhspan(0, FREE_ROW_COST, color=figures.GREEN, alpha=0.1, lw=0)
        for kind, colour in zip(kinds, figures.SERIES, strict=False):
            alike = [device for device in timed if device.kind == kind]
            for device in alike:
                rows = sorted(device.row_seconds)
                name = figures.label(subjects(each.label for each in alike)) if device is alike[0] else None
                costs = [device.row_cost(count) or 0 for count in rows]
                axes.plot(rows, costs, "o-", color=colour, lw=1.2, markersize=3.5, label=name)
        most = max(max(device.row_seconds) for device in timed)
        ticks = [2**power for power in range(most.bit_length())]
        axes.set_xscale("log")
        axes.set_xticks(ticks, map(str, ticks))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set(xlabel="rows in the pass", ylabel="time, relative to one row", ylim=(0, _HIGHEST_COST))
        axes.text(0.985, 0.04, "nearly free", transform=axes.transAxes, ha="right", color=figures.GREEN)
        figures.legend_above(axes)

    return figures.draw("Time of one layer against its row count", paint, height=2.7) if timed else None
