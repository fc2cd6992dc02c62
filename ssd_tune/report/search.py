"""The report of a search: DIR/report.html, drawn from its record."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ssd_runtime.files.atomic import write_atomically
from ssd_runtime.wording import counted
from ssd_tune.plan.presets import draft_advice
from ssd_tune.report import contender_plots, figures, load_plots, loads, search_plots
from ssd_tune.report.notes import cautions, derivations, lengths, limits_untimed
from ssd_tune.report.outcomes import outcomes
from ssd_tune.report.page import render
from ssd_tune.report.rows import rows_at
from ssd_tune.report.topology import machine_in_brief, placed_on
from ssd_tune.report.weights import weight_facts
from ssd_tune.results.evidence import ROLE_NAMES, Agreement
from ssd_tune.results.search_record import SearchRecord, TileGain, TrialRecord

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
    found = outcomes(evidence)
    # The concurrency that matters most is the lowest for a latency objective, and else the highest.
    concurrency = (min if evidence.objective.startswith("latency") else max)(
        {trial.concurrency for trial in record.trials} & set(evidence.workload.concurrency)
        or evidence.workload.concurrency,
        default=1,
    )
    trials = [trial for trial in record.trials if trial.concurrency == concurrency]
    modes = {trial.strategy.mode for trial in record.trials}.union(
        *(c.policy.modes for c in evidence.contenders)
    )
    plots = {
        "engine_speeds": [contender_plots.engine_speed(each.rows) for each in found],
        "node_speed": contender_plots.node_speed(rows_at(evidence, concurrency)),
        "ttft": contender_plots.latency(found, "TTFT"),
        "tpot": contender_plots.latency(found, "TPOT"),
        "ttft_by_load": load_plots.latency_against_load(evidence, "TTFT"),
        "tpot_by_load": load_plots.latency_against_load(evidence, "TPOT"),
        "latency": contender_plots.latency_against_throughput(evidence),
        "progress": search_plots.progress(trials),
        "importances": search_plots.importances(record.importances),
        "surface": search_plots.surface(record.surface),
        "acceptance": search_plots.acceptance(record.trace),
        "hit_rates": search_plots.hit_rates(record.trace) if "ssd" in modes else None,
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
        outcomes=found,
        loads=loads,
        served=(served := loads.distinct(evidence)),
        load_rows=loads.table((name, each.loads) for name, each in served),
        lengths=lengths(evidence),
        weights=weight_facts(evidence.weights),
        derivations=derivations(evidence),
        untimed=limits_untimed(evidence),
        cautions=[*cautions(record), *evidence.warnings],
        candidates=len(search_plots.by_candidate(record.trials)),
        load_lines=_load_lines(record),
        advice=record.suggested_draft and draft_advice(record.suggested_draft),
        topology=placed_on(record.machine, record.binding, winner.placement if winner else None),
        machine=machine_in_brief(record.machine),
        winner=winner,
        kept_tiles=_kept_tiles(record.tile_gains),
        failures=_failures_by_cause(record.trials),
        role_names=ROLE_NAMES,
        agreement=_AGREEMENT,
    )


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
