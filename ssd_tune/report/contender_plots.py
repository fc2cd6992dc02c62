"""The figures that compare a search's contenders."""

import textwrap
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

from markupsafe import Markup
from matplotlib.axes import Axes

from ssd_runtime.wording import counted
from ssd_tune.measure import Interval
from ssd_tune.report import figures
from ssd_tune.report.outcomes import Outcome
from ssd_tune.report.rows import Row
from ssd_tune.results.evidence import ROLE_NAMES, Evidence, Role
from ssd_tune.wording import number, times

COLOURS: dict[Role, str] = {
    **{"ar": figures.GREY, "sd": figures.ORANGE, "ssd": figures.BLUE, "winner": figures.GREEN},
    **{"chain": figures.PURPLE, "hand_set_ssd": "#8db4e6"},
}
_WIDEST_INTERVAL = 3.0
"""Intervals are cut at this multiple of the longest bar, so that one noisy contender shrinks no bar."""
_LINE_LETTERS, _LINE_HEIGHT = 64, 0.33  # of the text above a bar; a bar with one line has a height of 1


def _drawn(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.contender.role in COLOURS]


def engine_speed(rows: Sequence[Row]) -> Markup | None:
    bars = []
    for row in _drawn(rows):
        speed, gain = row.result.speed.tokens_per_second, row.result.speedup
        text = number(speed.value)
        if gain and "ar" not in (row.contender.role, row.shared_with):
            text += f"  ({times(gain.value)})"
        marks = [row.basis] if row.result.speed.basis != "clock" or row.shared_with else []
        marks += ["over a limit"] if row.limits == "missed" else []
        detail = str(row.contender.placement) if row.contender.role == "ar" else row.setting
        bars.append((row, " · ".join([figures.label(detail, 80), *marks]), speed, text))
    return _bar_chart("Speed of each contender", bars, predicted=False)


def node_speed(rows: Sequence[Row]) -> Markup | None:
    """Draws nothing if the machine holds one replica of each, since the engine's chart then says it all."""
    bars = []
    for row in _drawn(rows):
        total = row.contender.replicas * row.result.speed.tokens_per_second.value
        bars.append((row, counted(row.contender.replicas, "replica"), Interval(total), number(total)))
    if all(row.contender.replicas == 1 for row, *_ in bars):
        return None
    return _bar_chart("Predicted speed of the whole node for each contender", bars, predicted=True)


def _bar_chart(
    description: str, bars: list[tuple[Row, str, Interval, str]], predicted: bool
) -> Markup | None:
    """Draws bars, each from a row, the detail that stands above the bar, its speed and its label."""
    titles = [
        textwrap.wrap(f"{row.name}: {detail}", _LINE_LETTERS, break_on_hyphens=False)
        for row, detail, _, _ in bars
    ]
    places = list(accumulate(1 + _LINE_HEIGHT * (len(each) - 1) for each in titles))

    def paint(axes: Axes) -> None:
        edge = _WIDEST_INTERVAL * max(speed.value for _, _, speed, _ in bars)
        ends = [min(speed.high or speed.value, edge) for _, _, speed, _ in bars]
        letters = 0
        for place, end, title, (row, _, speed, text) in zip(places, ends, titles, bars, strict=True):
            colour = COLOURS[row.contender.role]
            weight = "bold" if row.contender.role == "winner" else "normal"
            pale = predicted or row.result.speed.basis == "predicted"
            axes.barh(place, speed.value, 0.4, facecolor=(colour, 0.3 if pale else 1.0), edgecolor=colour)
            axes.text(0, place - 0.31, "\n".join(title), fontweight=weight, fontsize=9, in_layout=False)
            if speed.low is not None and speed.high is not None:
                axes.plot([speed.low, end], [place] * 2, "|-", c=figures.INK, lw=1, markevery=[0])
                axes.plot(end, place, ">" if speed.high > edge else "|", c=figures.INK)
                text += f", up to {number(speed.high)}" if speed.high > edge else ""
            at, letters = (end, place), max(letters, len(text))
            axes.annotate(text, at, (5, 0), textcoords="offset points", va="center", fontweight=weight)
        room = min(0.6, 0.017 * letters + 0.02)
        axes.set(xlim=(0, (max(ends) or 1.0) / (1 - room)), ylim=(places[-1] + 0.4, 0.3), yticks=[])
        axes.set_xlabel("tokens per second")
        axes.spines["left"].set_visible(False)
        axes.grid(False)

    return figures.draw(description, paint, height=0.55 + 0.46 * places[-1]) if bars else None


def latency(outcomes: Sequence[Outcome], name: Literal["TTFT", "TPOT"]) -> Markup | None:
    """Draws a latency at the percentile of its limit, and the limit. With no limit, draws the median TTFT."""
    limit = next(
        (each for one in outcomes for each in one.winner.result.latencies if each.name == name), None
    )
    bars: dict[Role, dict[int, float]] = {}
    shared: set[tuple[Role, int]] = set()
    for place, outcome in enumerate(outcomes):
        for row in _drawn(outcome.rows):
            timed = (each for each in row.result.latencies if row.status(each) != "not timed")
            median = row.result.speed.ttft.p50 if row.result.speed.ttft and name == "TTFT" else None
            if (
                seconds := next((each.value for each in timed if each.name == name), None)
                if limit
                else median
            ):
                bars.setdefault(row.contender.role, {})[place] = 1e3 * seconds
            if not row.load and (row.shared_with or (name == "TTFT" and row.ttft_shared_with)):
                shared.add((row.contender.role, place))

    def paint(axes: Axes) -> None:
        width = 0.8 / len(bars)
        for index, role in enumerate(each for each in ROLE_NAMES if each in bars):
            values = bars[role]
            places = [place - 0.4 + (index + 0.5) * width for place in values]
            heights = list(values.values())
            drawn = axes.bar(places, heights, 0.9 * width, color=COLOURS[role], label=ROLE_NAMES[role])
            marks = ["shared" if (role, place) in shared else "" for place in values]
            axes.bar_label(drawn, marks, rotation=90, padding=3, fontsize=8)
        if limit:
            figures.limit_line(axes, limit.limit, -0.5)
            axes.update_datalim([(-0.5, 1e3 * limit.limit)])
        axes.set_xticks(range(len(outcomes)), [str(each.concurrency) for each in outcomes])
        axes.margins(y=0.25 if shared else 0.12)
        label = limit.label if limit else f"median {name}"
        axes.set(xlabel="concurrency", ylabel=f"{label}, ms", xlim=(-0.5, len(outcomes) - 0.5))
        axes.grid(False, axis="x")
        figures.legend_above(axes, 5)

    return figures.draw(f"{name} of each contender", paint) if bars else None


def latency_against_throughput(evidence: Evidence) -> Markup | None:
    curves = {
        contender.role: timed
        for contender in evidence.contenders
        if contender.role in COLOURS and (timed := [r.speed for r in contender.results if r.speed.tpot])
    }

    def paint(axes: Axes) -> None:
        for role, speeds in curves.items():
            points = [(each.tokens_per_second.value, each.tpot.p50 * 1e3) for each in speeds if each.tpot]
            # The winner is often one of the others, so it is a ring that leaves them visible.
            ring = role == "winner"
            style, size, fill = ("o--", 10, "none") if ring else ("o-", 5, COLOURS[role])
            xs, ys = [x for x, _ in points], [y for _, y in points]
            axes.plot(
                xs, ys, style, color=COLOURS[role], label=ROLE_NAMES[role], ms=size, markerfacecolor=fill
            )
            if ring and len(points) > 1:
                for speed, point in zip(speeds, points, strict=True):
                    axes.annotate(str(speed.concurrency), point, (7, -12), textcoords="offset points")
        axes.set(xlabel="tokens per second, all streams", ylabel="median ms per token")
        axes.update_datalim([(0, 0)])
        axes.margins(0.1)
        axes.set(xlim=(0, None), ylim=(0, None))
        figures.legend_above(axes, 5)

    return figures.draw("Time per token against throughput", paint) if curves else None
