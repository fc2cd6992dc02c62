"""The figures that show how a search went. Each is None where the record has nothing to draw."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean, geometric_mean
from typing import TypeVar

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ssd_runtime.timeline import WAIT
from ssd_tune.report import figures
from ssd_tune.results.search_record import SurfacePoint, TileGain, Timeline, TraceSummary, TrialRecord
from ssd_tune.wording import number, percent, times

T = TypeVar("T")

# These keep a page under 2 MB, and its figures readable, whatever the size of the search.
MOST_POINTS, MOST_BARS, MOST_COLUMNS, MOST_SPANS = 1200, 14, 10, 200
_SPAN_COLOURS = {
    **{"verify": figures.BLUE, "decode": figures.BLUE, "prefill": figures.PURPLE, WAIT: "#c9d0d9"},
    **{"branches": figures.ORANGE, "draft": "#8a5a22", "miss": figures.RED, "lookup": figures.GREEN},
}


def _thinned(items: Sequence[T], limit: int) -> list[T]:
    """Returns at most `limit` evenly spaced items, with the first and the last."""
    return [items[round(place)] for place in np.linspace(0, len(items) - 1, min(limit, len(items)))]


def _dots_by_mode(axes: Axes, dots: Sequence[tuple[str, float, float]]) -> None:
    shown = _thinned(dots, MOST_POINTS)
    size, alpha = (4.5, 0.75) if len(shown) < 80 else (3, 0.55)
    for mode, colour in figures.MODE_COLOURS.items():
        if points := [(x, y) for each, x, y in shown if each == mode]:
            axes.plot(
                *np.transpose(points), "o", color=colour, ms=size, alpha=alpha, mew=0, label=mode.upper()
            )


def _candidate(trial: TrialRecord) -> Hashable:
    return trial.placement, trial.draft, trial.strategy, trial.concurrency, trial.tiles


def by_candidate(trials: Sequence[TrialRecord]) -> list[list[TrialRecord]]:
    """Returns the trials that gave a speed, with each candidate's repeats together."""
    groups = defaultdict(list)
    for trial in trials:
        if trial.measured:
            groups[_candidate(trial)].append(trial)
    return list(groups.values())


def best_mean_so_far(trials: Sequence[TrialRecord]) -> list[float]:
    """Returns the best candidate's mean speed after each trial. The best single trial would be luck."""
    speeds: dict[Hashable, list[float]] = defaultdict(list)
    means, best = {}, []
    for trial in trials:
        key = _candidate(trial)
        speeds[key].append(trial.measured or 0.0)
        means[key] = fmean(speeds[key])
        best.append(max(means.values()))
    return best


def progress(trials: Sequence[TrialRecord]) -> Markup | None:
    """Draws each trial's speed against time, and the best mean. `trials` share one concurrency."""
    ordered = sorted(trials, key=lambda trial: trial.seconds)
    dots = [(trial.strategy.mode, trial.seconds, trial.measured) for trial in ordered if trial.measured]
    failed = _thinned([trial.seconds for trial in ordered if trial.state != "complete"], MOST_SPANS)

    def paint(axes: Axes) -> None:
        _dots_by_mode(axes, dots)
        best = best_mean_so_far([trial for trial in ordered if trial.measured])
        steps = _thinned([(when, mean) for (_, when, _), mean in zip(dots, best, strict=True)], MOST_POINTS)
        axes.step(*np.transpose(steps), where="post", c=figures.INK, lw=1, label="best mean")
        if failed:
            axes.plot(failed, [0] * len(failed), "x", color=figures.RED, label="failed", clip_on=False)
        axes.set(xlabel="seconds since the search began", ylabel="tokens per second")
        axes.set_ylim(0, max(speed for *_, speed in dots) * 1.08)
        figures.legend_above(axes, 5)

    return figures.draw("Speed of each trial over time", paint) if dots else None


def predicted_against_measured(trials: Sequence[TrialRecord]) -> Markup | None:
    """Draws a dot for each candidate: the prediction before its first trial, and the mean of all."""
    dots = [
        (first.strategy.mode, first.predicted, fmean(each.measured or 0.0 for each in (first, *others)))
        for first, *others in by_candidate(trials)
        if first.predicted
    ]

    def paint(axes: Axes) -> None:
        speeds = [speed for _, *pair in dots for speed in pair]
        ends = np.array([min(speeds) * 0.85, max(speeds) * 1.1])
        axes.fill_between(ends, ends / 1.1, ends / 0.9, color=figures.RULE, alpha=0.7, lw=0, label="±10%")
        axes.plot(ends, ends, color=figures.GREY, lw=0.8)
        _dots_by_mode(axes, dots)
        axes.set(xlabel="predicted tokens per second", ylabel="measured", xlim=tuple(ends), ylim=tuple(ends))
        figures.legend_above(axes)

    return figures.draw("Predicted against measured speed", paint) if dots else None


def importances(shares: Mapping[str, float]) -> Markup | None:
    top = sorted(shares.items(), key=lambda item: -item[1])[:MOST_BARS]

    def paint(axes: Axes) -> None:
        bars = axes.barh(range(len(top)), [share for _, share in top], 0.6)
        axes.bar_label(bars, [percent(share) for _, share in top], padding=4)
        figures.name_bars(axes, [name for name, _ in top])
        axes.margins(x=0.15)
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.set_xlabel("importance")

    height = figures.height_for(len(top))
    return figures.draw("Importance of each parameter", paint, height=height) if top else None


def surface(points: Sequence[SurfacePoint]) -> Markup | None:
    if not points:
        return None
    best = max(points, key=lambda point: point.predicted)
    lengths = sorted({point.draft_length for point in points})
    every_budget = sorted({point.fan_out_budget for point in points})
    budgets = sorted({*_thinned(every_budget, MOST_COLUMNS), best.fan_out_budget})
    grid = np.full((len(lengths), len(budgets)), np.nan)
    for point in points:
        if point.fan_out_budget in budgets:
            cell = lengths.index(point.draft_length), budgets.index(point.fan_out_budget)
            grid[cell] = np.fmax(grid[cell], point.predicted)
    dark = 0.4 * np.nanmin(grid) + 0.6 * best.predicted

    def paint(axes: Axes) -> None:
        axes.pcolormesh(np.ma.masked_invalid(grid), cmap="Blues", edgecolors="white", linewidth=1)
        for row, column in np.argwhere(np.isfinite(grid)):
            speed = float(grid[row, column])
            ink = "white" if speed > dark else figures.INK
            axes.text(column + 0.5, row + 0.5, number(speed), ha="center", va="center", c=ink, fontsize=8.5)
        corner = budgets.index(best.fan_out_budget), lengths.index(best.draft_length)
        axes.add_patch(Rectangle(corner, 1, 1, fill=False, ec=figures.ORANGE, lw=2, clip_on=False))
        axes.set_xticks(np.arange(len(budgets)) + 0.5, [str(budget or "SD") for budget in budgets])
        axes.set_yticks(np.arange(len(lengths)) + 0.5, [str(length) for length in lengths])
        axes.set(xlabel="fan-out budget", ylabel="draft length K")
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
        axes.grid(False)

    height = figures.height_for(len(lengths))
    return figures.draw("Predicted speed by draft length and fan-out", paint, height=height)


def acceptance(trace: TraceSummary | None) -> Markup | None:
    shares = trace.acceptance_by_position[:16] if trace else ()

    def paint(axes: Axes) -> None:
        positions = range(1, len(shares) + 1)
        bars = axes.bar(positions, shares, 0.7)
        axes.bar_label(bars, list(map(percent, shares)), padding=2, fontsize=9 if len(shares) < 12 else 7)
        axes.set(xlabel="position in the draft", ylabel="rounds that accept it", ylim=(0, 1.08))
        axes.set_xticks(positions)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(False, axis="x")

    return figures.draw("Acceptance by position", paint) if shares else None


def hit_rates(trace: TraceSummary | None) -> Markup | None:
    curves = trace.hit_curves[: len(figures.SERIES)] if trace else ()

    def paint(axes: Axes) -> None:
        for curve in curves:
            name = f"{figures.label(curve.fan_out, 14)}, K={curve.draft_length}"
            axes.plot(curve.budgets, curve.hit_rates, "o-" if curve.exact else "o--", label=name)
        axes.set(xlabel="fan-out budget", ylabel="hit rate", xlim=(0, None), ylim=(0, 1.04))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        figures.legend_above(axes, 3)

    return figures.draw("Hit rate against fan-out budget", paint) if curves else None


def tile_ratios(gains: Sequence[TileGain]) -> dict[str, list[float]]:
    """Returns, for each kernel, the tuned tile's speed over the default's at each row count."""
    by_kernel = defaultdict(list)
    for gain in gains:
        if gain.tuned_seconds > 0 and gain.default_seconds > 0:
            name = f"{gain.model} {gain.shape.removeprefix('linear/').replace('/', ' ')}"
            by_kernel[name].append(gain.default_seconds / gain.tuned_seconds)
    return by_kernel


def tile_gains(gains: Sequence[TileGain]) -> Markup | None:
    """Draws the gain of each kernel from its tuned tiles. One that kept its defaults gets no bar."""
    changed = [(name, ratios) for name, ratios in tile_ratios(gains).items() if set(ratios) != {1}]
    top = sorted(changed, key=lambda item: -geometric_mean(item[1]))[:MOST_BARS]

    def paint(axes: Axes) -> None:
        for place, (_, ratios) in enumerate(top):
            mean, dots = geometric_mean(ratios), _thinned(sorted(ratios), MOST_BARS)
            axes.barh(place, mean - 1, 0.6, left=1, color=figures.BLUE, alpha=0.45)
            axes.plot(dots, [place] * len(dots), "o", color=figures.INK, markersize=2.5, clip_on=False)
            axes.annotate(times(mean), (dots[-1], place), (6, 0), textcoords="offset points", va="center")
        figures.name_bars(axes, [name for name, _ in top])
        low, high = min(1.0, *(min(r) for _, r in top)), max(1.1, *(max(r) for _, r in top))
        axes.set(xlim=(low, high + 0.3 * (high - low)), xlabel="times the default tile's speed")
        axes.xaxis.set_major_locator(MaxNLocator(4))

    height = figures.height_for(len(top))
    return figures.draw("Gain of each kernel from its tiles", paint, height=height) if top else None


def timeline(rounds: Timeline | None, width: float) -> Markup | None:
    spans = sorted(rounds.spans, key=lambda span: span.start)[:MOST_SPANS] if rounds else []
    tracks = sorted({span.track for span in spans}, key=lambda track: (track != "target", track))
    by_name = defaultdict(list)
    for span in spans:
        by_name["miss" if span.miss and span.track == "draft" else span.name].append(span)

    def paint(axes: Axes) -> None:
        for name, group in by_name.items():
            axes.barh(
                [tracks.index(span.track) for span in group],
                [(span.end - span.start) * 1e3 for span in group],
                0.56,
                left=[span.start * 1e3 for span in group],
                color=_SPAN_COLOURS.get(name, figures.GREY),
                edgecolor="white",
                linewidth=0.5,
                label=figures.label(name, 18),
            )
        if misses := [span.start * 1e3 for span in spans if span.miss and span.track == tracks[0]]:
            axes.plot(misses, [-0.42] * len(misses), "v", color=figures.RED, clip_on=False)
        figures.name_bars(axes, tracks)
        axes.set_xlabel("milliseconds")
        figures.legend_above(axes, 8 if width > figures.HALF_WIDTH else 4)

    return figures.draw("Target and draft work over time", paint, width=width, height=1.9) if spans else None
