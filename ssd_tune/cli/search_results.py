"""A search's results in the terminal: the tables, what won at each concurrency, and the next steps."""

import shlex
from pathlib import Path

from rich.console import RenderableType
from rich.table import Table

from ssd_runtime.wording import counted
from ssd_tune.cli.terminal import table_of
from ssd_tune.plan.presets import draft_advice
from ssd_tune.report import loads
from ssd_tune.report.notes import cautions, derivations, lengths, limits_untimed
from ssd_tune.report.outcomes import Outcome, outcomes
from ssd_tune.report.rows import Row
from ssd_tune.report.weights import weight_facts
from ssd_tune.results.search_record import SearchRecord
from ssd_tune.results.service import UnderLoad
from ssd_tune.wording import duration, printable

_OUTPUTS = {
    "equal": "= AR",
    "near_tie": "near-tie",
    "beyond_near_tie": "differ",
    "diverged": "DIFFER",
    "not_compared": None,
}


def results(record: SearchRecord) -> list[RenderableType]:
    """Returns the tables, and then the conclusions, which so stay on the screen."""
    evidence, found = record.evidence, outcomes(record.evidence)
    parts: list[RenderableType] = []
    for outcome in found:
        parts += [f"Concurrency {outcome.concurrency}: decode only, with 95% intervals"]
        parts += [_table(outcome, [_speeds(outcome, row) for row in outcome.rows]), ""]
        parts += [_table(outcome, [_counts(row) for row in outcome.rows])]
        reasons = {row.name: outcome.reason(row) for row in outcome.rows}
        parts += [*(f"{name} is above the winner, but {why}." for name, why in reasons.items() if why), ""]
    if served := loads.distinct(evidence):
        rows = loads.table((name, each.loads) for name, each in served)
        parts += ["Under load", table_of(rows, loads.LEFT, box=None), loads.EXPLANATION]
        parts += [*(f"{name}: {loads.scheduling(each)}." for name, each in served), ""]
    parts += derivations(evidence)
    parts += [f"{lengths(evidence)} {counted(evidence.trials, 'trial')} in {duration(evidence.seconds)}.", ""]
    parts += [line for outcome in found for line in _conclusion(outcome)]
    winner = evidence.contender("winner")
    parts += [line for load in (winner.loads if winner else ()) for line in _served(load)]
    parts += [f"{title}: {text}" for title, text in weight_facts(evidence.weights).items()]
    parts += ["", evidence.verdict, *(f"Caution: {each}" for each in cautions(record))]
    return [printable(part, 2000) if isinstance(part, str) else part for part in parts]


def _table(outcome: Outcome, cells: list[dict[str, str | None]]) -> Table:
    styles = ["bold" if row is outcome.winner else "none" for row in outcome.rows]
    return table_of(cells, ("", "Config", "Devices", "Basis"), box=None, row_styles=styles)


def _speeds(outcome: Outcome, row: Row) -> dict[str, str | None]:
    result = row.result
    plain = row.contender.role == "ar" or row.shared_with == "ar"
    return {
        "": row.name,
        "Config": printable(row.setting, 80),
        "Devices": str(row.contender.placement),
        "tok/s": result.speed.tokens_per_second.text(),
        "× AR": "1.00" if plain else result.speedup.text(2) if result.speedup else None,
        "per device": f"{result.tokens_per_second_per_device:.1f}",
        **(
            {outcome.objective: f"{result.objective:.1f}" if result.objective else None}
            if outcome.objective
            else {}
        ),
        "J/token": f"{result.speed.joules_per_token:.2f}" if result.speed.joules_per_token else None,
    }


def _counts(row: Row) -> dict[str, str | None]:
    speed, limits = row.result.speed, row.limits
    counts = {"Prompts": speed.prompts, "Tokens": speed.tokens, "Rounds": speed.rounds}
    counts |= {
        "Runs": 0 if speed.prompts or speed.rounds else speed.samples,
        "Requests": speed.requests if limits else 0,
    }
    return {
        "": row.name,
        "Basis": row.basis,
        **{title: f"{value:,}" if value else None for title, value in counts.items()},
        **{
            each.label: None if row.status(each) == "not timed" else duration(each.value)
            for each in row.result.latencies
        },
        "Limits": limits,
        "Output": _OUTPUTS[row.contender.outputs],
    }


def _conclusion(outcome: Outcome) -> list[str]:
    winner, result = outcome.winner, outcome.winner.result
    figures = [result.speed.tokens_per_second.text(1, " tok/s")]
    if outcome.gain:
        figures.append(f"{outcome.gain.text(2, '×')} AR")
    if outcome.objective and result.objective:
        figures.append(f"{outcome.objective} {result.objective:.1f} tok/s")
    lines = [
        f"Concurrency {outcome.concurrency}: {winner.setting}, {', '.join(figures)}: {outcome.certainty}."
    ]
    if winner.limits and not winner.load:
        details = filter(None, [*map(winner.against_limit, result.latencies), winner.requests])
        lines.append(f"  Limits {winner.limits}: {'; '.join(details)}".removesuffix(": ") + ".")
    if winner.proposals:
        lines.append(f"  A round: {winner.proposals}.")
    if outcome.chain_gain:
        lines.append(f"  Over the best fixed chain: {outcome.chain_gain}.")
    return [*lines, f"  Wall clock: {outcome.wall_clock}.", f"  Gain from tiles: {outcome.tile_gain}."]


def _served(load: UnderLoad) -> list[str]:
    lines = [f"Serving at {load.arrivals}: {loads.summary(load)}."] if load.service else []
    if status := loads.status_of(load.latencies):
        where = "" if lines else f" at {load.arrivals}"
        lines.append(f"  Limits {status}{where}: {loads.against_limits(load)}.")
    return lines


def next_steps(record: SearchRecord, report: Path) -> list[str]:
    lines = [f"Report: {report}"]
    if record.interrupted:
        lines.insert(0, "The same command resumes the search.")
    if record.config_path:
        marks = {
            "unconfirmed": not record.evidence.confirmed,
            "limits missed": record.limits_met is False,
            "limits not timed": limits_untimed(record.evidence),
        }
        marked = ", ".join(mark for mark, holds in marks.items() if holds)
        lines.append(f"Config: {record.config_path}{f' ({marked})' if marked else ''}")
    if record.config_path and not record.random_weights:
        config = shlex.quote(f"config={record.config_path}")
        lines.append(f'Try it: ssd-tune generate {config} prompt="Why is the sky blue?"')
    if (record.nondeterministic_gain or 1) >= 1.005:
        lines.append(f"Predicted with deterministic=false: {record.nondeterministic_gain:.2f}× this speed.")
    if record.vllm_flags:
        lines.append(f"The equivalent in vLLM (not measured): {record.vllm_flags}")
    if record.vllm_difference:
        lines.append(record.vllm_difference)
    if record.vllm_obstacle:
        lines.append(f"vLLM has no equivalent: {record.vllm_obstacle}.")
    if record.suggested_draft:
        lines.append(draft_advice(record.suggested_draft))
    return lines
