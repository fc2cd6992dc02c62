"""The figures that compare a search's contenders."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup
from matplotlib.axes import Axes

from ssd_runtime.hardware.machine import counted
from ssd_tune.measure import Interval
from ssd_tune.report import figures
from ssd_tune.results.evidence import ROLE_NAMES, Contender, Evidence, Result, Role
from ssd_tune.wording import number, times

NAMES: dict[Role, str] = {**ROLE_NAMES, "winner": "Tuned", "winner_default_tiles": "Tuned, default tiles"}
_COLOURS: dict[Role, str] = {
    **{"ar": figures.GREY, "sd": figures.ORANGE, "ssd": figures.BLUE, "winner": figures.GREEN},
    **{"hand_set_ssd": "#8db4e6", "winner_default_tiles": "#8fcdb3"},
}
_BAR_ROLES: tuple[Role, ...] = ("ar", "sd", "hand_set_ssd", "ssd", "winner")
_WIDEST_INTERVAL = 1.75
"""Intervals are cut at this multiple of the longest bar, so that one noisy contender shrinks no bar."""


@dataclass(frozen=True)
class Bar:
    contender: Contender
    result: Result


def headline_concurrency(evidence: Evidence) -> int:
    """Returns the concurrency that matters most: the lowest for a latency objective, else the highest."""
    choose = min if evidence.objective.startswith("latency") else max
    return choose(evidence.workload.concurrency, default=1)


def headline_bars(evidence: Evidence) -> list[Bar]:
    concurrency = headline_concurrency(evidence)
    return [
        Bar(contender, result)
        for role in _BAR_ROLES
        if (contender := evidence.contender(role))
        for result in contender.results
        if result.speed.concurrency == concurrency
    ]


def engine_speed(bars: Sequence[Bar]) -> Markup | None:
    rows = []
    for bar in bars:
        speed, gain = bar.result.speed, bar.result.speedup
        text = number(speed.tokens_per_second.value)
        if speed.concurrency > 1:
            text += f", {number(speed.stream_tokens_per_second)} a stream"
        if gain and bar.contender.role != "ar":
            text += f"  ({times(gain.value)})"
        detail = f"{bar.contender.label} on {bar.contender.placement}"
        if bar.contender.role != "winner":  # the others' names already give their mode
            detail = re.sub(r"^(AR on|S?SD) ", "", detail)
        rows.append((bar.contender.role, detail, speed.tokens_per_second, text))
    return _bar_chart("Measured speed of each contender", rows, solid=True)


def node_speed(bars: Sequence[Bar]) -> Markup | None:
    rows = []
    for bar in bars:
        replicas = bar.contender.replicas
        total = replicas * bar.result.speed.tokens_per_second.value
        rows.append((bar.contender.role, counted(replicas, "replica"), Interval(total), number(total)))
    return _bar_chart("Predicted speed of the whole node for each contender", rows, solid=False)


def _bar_chart(description: str, rows: list[tuple[Role, str, Interval, str]], solid: bool) -> Markup | None:
    """Draws a bar for each row: a role, the detail that stands above the bar, its speed and its label."""

    def paint(axes: Axes) -> None:
        edge = _WIDEST_INTERVAL * max(speed.value for _, _, speed, _ in rows)
        ends = [min(speed.high or speed.value, edge) for _, _, speed, _ in rows]
        for place, (role, detail, speed, text) in enumerate(rows):
            weight = "bold" if role == "winner" else "normal"
            fill = _COLOURS[role], 1.0 if solid else 0.3
            axes.barh(place, speed.value, 0.4, facecolor=fill, edgecolor=_COLOURS[role])
            title = f"{NAMES[role]}: {detail}"
            axes.text(0, place - 0.31, figures.label(title, 62), fontweight=weight, fontsize=9)
            if speed.low is not None and speed.high is not None:
                axes.plot([speed.low, ends[place]], [place] * 2, "|-", c=figures.INK, lw=1, markevery=[0])
                axes.plot(ends[place], place, ">" if speed.high > edge else "|", c=figures.INK)
            end = ends[place], place
            axes.annotate(text, end, (5, 0), textcoords="offset points", va="center", fontweight=weight)
        longest = max(ends) or 1.0
        room = 0.02 * max(len(text) for *_, text in rows) + 0.02
        axes.set(xlim=(0, longest / (1 - room)), ylim=(len(rows) - 0.6, -0.7), yticks=[])
        note = "  (▶: the interval goes further)" if edge in ends else ""
        axes.set_xlabel(f"tokens per second{note}")
        axes.spines["left"].set_visible(False)
        axes.grid(False)

    return figures.draw(description, paint, height=0.55 + 0.46 * len(rows)) if rows else None


def latency_against_throughput(evidence: Evidence) -> Markup | None:
    curves = {
        contender.role: [each.speed for each in contender.results if each.speed.tpot]
        for contender in evidence.contenders
        if contender.role in _BAR_ROLES
    }

    def paint(axes: Axes) -> None:
        for role, speeds in curves.items():
            points = [(each.tokens_per_second.value, each.tpot.p50 * 1e3) for each in speeds if each.tpot]
            # The winner is often one of the others, so it is a ring that leaves them visible.
            ring = role == "winner"
            style, size, fill = ("o--", 10, "none") if ring else ("o-", 5, _COLOURS[role])
            xs, ys = [x for x, _ in points], [y for _, y in points]
            axes.plot(xs, ys, style, color=_COLOURS[role], label=NAMES[role], ms=size, markerfacecolor=fill)
            if ring and len(points) > 1:
                for speed, point in zip(speeds, points, strict=True):
                    axes.annotate(str(speed.concurrency), point, (7, -12), textcoords="offset points")
        axes.set(xlabel="tokens per second, all streams", ylabel="median ms per token")
        axes.update_datalim([(0, 0)])
        axes.margins(0.1)
        axes.set(xlim=(0, None), ylim=(0, None))
        figures.legend_above(axes, 5)

    return figures.draw("Time per token against throughput", paint) if any(curves.values()) else None
