"""Latency against load, with the limits as lines."""

from markupsafe import Markup
from matplotlib.axes import Axes

from ssd_tune.report import figures
from ssd_tune.report.contender_plots import COLOURS
from ssd_tune.report.loads import distinct
from ssd_tune.results.evidence import Evidence
from ssd_tune.results.service import Name, UnderLoad

_ABOVE_LIMIT = 3.0  # the axis ends at this multiple of the limit, since a queue grows without end


def latency_against_load(evidence: Evidence, name: Name) -> Markup | None:
    """Draws the simulator's curves against the rate, and the real runs that had one as dots."""
    drawn = [(title, each) for title, each in distinct(evidence) if each.curve]
    if not (winner := evidence.contender("winner")) or not drawn:
        return None
    limit = next((each for load in winner.loads for each in load.latencies if each.name == name), None)

    def points(loads: tuple[UnderLoad, ...], basis: str) -> tuple[list[float], list[float]]:
        found = [(load.arrivals.rate, getattr(load, basis)) for load in loads]
        tails = [(rate, each.tail(name)) for rate, each in found if rate and each]
        return [rate for rate, tail in tails if tail], [1e3 * tail for _, tail in tails if tail]

    def paint(axes: Axes) -> None:
        for title, each in drawn:
            colour, width = COLOURS[each.role], 2.2 if each is winner else 1.3
            axes.plot(*points(each.curve, "simulated"), color=colour, lw=width, label=title)
            axes.plot(*points(each.loads, "measured"), "o", color=colour, ms=6, markeredgecolor="white")
        if winner.capacity:
            axes.axvline(winner.capacity, color=COLOURS["winner"], ls=":", lw=1.2)
        axes.set(xlim=(0, None), ylim=(0, None))
        if limit:
            lowest = max(min(points(each.curve, "simulated")[1], default=0) for _, each in drawn)
            top = min(axes.get_ylim()[1], _ABOVE_LIMIT * max(1e3 * limit.limit, lowest))
            axes.set_ylim(0, max(top, 1.2e3 * limit.limit))
            figures.limit_line(axes, limit.limit, 0)
        share = next(load.simulated.percentile for _, each in drawn for load in each.curve if load.simulated)
        axes.set(xlabel="requests a second, arriving at random", ylabel=f"p{share:g} {name}, ms")
        figures.legend_above(axes, 3)

    return figures.draw(f"{name} against the rate of requests", paint)
