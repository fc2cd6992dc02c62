"""The report of a search: DIR/report.html, drawn from its record."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ssd_runtime.files.atomic import write_atomically
from ssd_runtime.hardware.machine import counted
from ssd_tune.report import contender_plots, figures, search_plots
from ssd_tune.report.page import render
from ssd_tune.report.topology import machine_in_brief, placed_on
from ssd_tune.results.evidence import Agreement
from ssd_tune.results.search_record import SearchRecord, TileGain, TrialRecord
from ssd_tune.wording import duration, number, printable, times

FILE_NAME = "report.html"
_AGREEMENT: dict[Agreement, str] = {
    "equal": "equal",
    "near_tie": "equal up to a near-tie",
    "beyond_near_tie": "differs, under another order of sums",
    "diverged": "DIVERGED",
    "not_compared": "not compared",
}


def write_report(record: SearchRecord, folder: Path) -> Path:
    write_atomically(folder / FILE_NAME, search_page(record))
    return folder / FILE_NAME


def search_page(record: SearchRecord) -> str:
    evidence = record.evidence
    winner = evidence.contender("winner")
    concurrency = contender_plots.headline_concurrency(evidence)
    bars = contender_plots.headline_bars(evidence)
    trials = [trial for trial in record.trials if trial.concurrency == concurrency]
    plots = {
        "engine_speed": contender_plots.engine_speed(bars),
        "node_speed": contender_plots.node_speed(bars),
        "latency": contender_plots.latency_against_throughput(evidence),
        "progress": search_plots.progress(trials),
        "importances": search_plots.importances(record.importances),
        "surface": search_plots.surface(record.surface),
        "acceptance": search_plots.acceptance(record.trace),
        "hit_rates": search_plots.hit_rates(record.trace),
        "tiles": search_plots.tile_gains(record.tile_gains),
        "predictions": search_plots.predicted_against_measured(record.trials),
        "timeline_wide": search_plots.timeline(record.timeline, figures.FULL_WIDTH),
        "timeline_narrow": search_plots.timeline(record.timeline, figures.HALF_WIDTH),
    }
    return render(
        "search.html",
        record=record,
        evidence=evidence,
        concurrency=concurrency,
        plots=plots,
        cautions=_cautions(record),
        load_lines=_load_lines(record),
        topology=placed_on(record.machine, record.binding, winner.placement if winner else None),
        machine=machine_in_brief(record.machine),
        winner=winner,
        kept_tiles=_kept_tiles(record.tile_gains),
        failures=_failures_by_cause(record.trials),
        role_names=contender_plots.NAMES,
        agreement=_AGREEMENT,
    )


def search_summary(record: SearchRecord) -> list[str]:
    """Returns the report as a few lines of plain text, for the terminal or a ticket."""
    evidence = record.evidence
    lines = [evidence.verdict, *(f"Caution: {caution}" for caution in _cautions(record))]
    for bar in contender_plots.headline_bars(evidence):
        contender, result = bar.contender, bar.result
        speed = number(result.speed.tokens_per_second.value)
        lines.append(
            f"  {contender_plots.NAMES[contender.role]:<13}{speed:>7} tok/s"
            f"{times(result.speedup.value) if result.speedup else '':>8}"
            f"  {contender.label} on {contender.placement}"
        )
    lines.append(f"{counted(evidence.trials, 'trial')} in {duration(evidence.seconds)}.")
    return [printable(line, 1000) for line in lines]


def _cautions(record: SearchRecord) -> list[str]:
    conditions = {
        "The search was interrupted.": record.interrupted,
        "Unconfirmed: these are the trials' own figures, not measured again side by side.": (
            not record.evidence.confirmed
        ),
        "Random weights: step times are real, acceptance is not, and this config cannot be served.": (
            record.random_weights
        ),
        "No setting met the objective's limits. The nearest is shown.": record.limits_met is False,
    }
    return [*(text for text, holds in conditions.items() if holds), *record.evidence.warnings]


def _load_lines(record: SearchRecord) -> dict[str, str]:
    if record.config_path is None:
        return {}
    config = shlex.quote(f"config={record.config_path}")
    serve = "" if record.random_weights else f"\nssd-tune serve {config}"
    return {
        "Python": f"from ssd_runtime import Engine\nengine = Engine.from_config({record.config_path!r})",
        "Shell": f"ssd-tune bench {config}{serve}",
    }


def _kept_tiles(gains: Sequence[TileGain]) -> str:
    kept = [set(ratios) == {1} for ratios in search_plots.tile_ratios(gains).values()]
    if not any(kept):
        return ""
    return f"The default tiles were kept for {kept.count(True)} of {counted(len(kept), 'kernel')}."


def _failures_by_cause(trials: Sequence[TrialRecord]) -> list[list[TrialRecord]]:
    """Returns the failed trials in groups of one cause, the largest group first."""
    groups = defaultdict(list)
    for trial in trials:
        if trial.state != "complete":
            groups[trial.state, trial.cause].append(trial)
    return sorted(groups.values(), key=len, reverse=True)
