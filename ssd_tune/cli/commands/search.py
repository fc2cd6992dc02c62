"""`ssd-tune search`: tune, freeze, and show the table."""

from __future__ import annotations

import shlex
import signal
import time
from typing import TYPE_CHECKING

from rich.table import Table

from ssd_tune.cli.terminal import Terminal, table_of
from ssd_tune.search.settings import SearchSettings

if TYPE_CHECKING:
    from ssd_tune.measure import Percentiles
    from ssd_tune.results.evidence import Evidence
    from ssd_tune.results.search_record import SearchRecord

Settings = SearchSettings
_OUTPUTS = {
    "equal": "= AR",
    "near_tie": "near-tie",
    "beyond_near_tie": "differ",
    "diverged": "DIFFER",
    "not_compared": "-",
}


def run(settings: Settings, terminal: Terminal) -> int:
    started = time.monotonic()
    with terminal.progress("Planning") as update:
        from ssd_tune.search.pipeline import run_search

        record = run_search(settings, terminal.command, update, terminal.config_dir, started)
    evidence = record.evidence
    for warning in evidence.warnings:
        terminal.note(f"warning: {warning}")
    if evidence.contenders:
        for index, concurrency in enumerate(evidence.workload.concurrency):
            terminal.show(_table(evidence, index, concurrency), "")
    terminal.show(evidence.verdict, "", *_next_steps(record, settings))
    terminal.document(record)
    if record.interrupted:
        return 128 + signal.SIGINT
    return 1 if record.limits_met is False else 0


def _table(evidence: Evidence, index: int, concurrency: int) -> Table:
    from ssd_tune.results.evidence import INT8_SUFFIX, ROLE_NAMES

    contenders = evidence.contenders
    limited = any(each.meets_limits is not None for each in contenders)
    drafts_differ = len({each.draft for each in contenders} - {None}) > 1
    rows = []
    for each in contenders:
        result, strategy = each.results[index], each.policy.at(concurrency)
        label = strategy.label
        if each.draft and strategy.lookahead and drafts_differ:
            label += f", {each.draft.rpartition('/')[2]}"
        elif each.draft and strategy.lookahead and each.draft.endswith(INT8_SUFFIX):
            label += ", int8"
        speedup = result.speedup.text(2) if result.speedup else "-"
        row = {
            "": ROLE_NAMES[each.role],
            "Config": label,
            "Devices": str(each.placement),
            "tok/s": result.speed.tokens_per_second.text(),
            "× AR": "1.00" if each.role == "ar" else speedup,
            "per device": f"{result.tokens_per_second_per_device:.1f}",
            "p99 TTFT": _p99(result.speed.ttft) if limited else None,
            "p99 TPOT": _p99(result.speed.tpot) if limited else None,
            "J/token": f"{result.speed.joules_per_token:.2f}" if result.speed.joules_per_token else None,
            "Output": _OUTPUTS[each.outputs],
        }
        rows.append(row)
    timed = any(each.results[index].speed.samples for each in contenders)
    title = f"Concurrency {concurrency}: {'held-out prompts, 95% intervals' if timed else 'from the trials'}"
    styles = ["bold" if each.role == "winner" else "none" for each in contenders]
    left = ("", "Config", "Devices")
    return table_of(rows, left, title=title, title_justify="left", box=None, row_styles=styles)


def _p99(seconds: Percentiles | None) -> str:
    return f"{1000 * seconds.p99:.1f} ms" if seconds else "-"


def _next_steps(record: SearchRecord, settings: Settings) -> list[str]:
    from ssd_tune.search.passes.freeze.files import report_path

    lines = [f"Report: {report_path(settings.out, record)}"]
    if record.interrupted:
        lines.insert(0, "The search was interrupted. The same command resumes it.")
    if record.config_path:
        lines.append(f"Config: {record.config_path}{'' if record.evidence.confirmed else ' (unconfirmed)'}")
    if record.config_path and not record.random_weights:
        config = shlex.quote(f"config={record.config_path}")
        lines.append(f'Try it: ssd-tune generate {config} prompt="Why is the sky blue?"')
    if (record.nondeterministic_gain or 1) >= 1.005:
        lines.append(f"Predicted with deterministic=false: {record.nondeterministic_gain:.2f}× this speed.")
    if record.vllm_flags:
        lines.append(f"The equivalent in vLLM (not measured): {record.vllm_flags}")
    if record.vllm_obstacle:
        lines.append(f"vLLM has no equivalent: {record.vllm_obstacle}.")
    return lines
