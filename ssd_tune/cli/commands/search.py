"""`ssd-tune search`: tune, freeze, and show the table."""

from __future__ import annotations

import shlex
import signal
import time
from typing import TYPE_CHECKING

from rich.table import Column, Table

from ssd_tune.cli.terminal import Terminal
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
    for warning in record.evidence.warnings:
        terminal.note(f"warning: {warning}")
    for index, concurrency in enumerate(
        record.evidence.workload.concurrency if record.evidence.contenders else ()
    ):
        terminal.show(_table(record.evidence, index, concurrency), "")
    terminal.show(record.evidence.verdict, "", *_next_steps(record, settings))
    terminal.document(record)
    return 128 + signal.SIGINT if record.interrupted else int(record.limits_met is False)


def _table(evidence: Evidence, index: int, concurrency: int) -> Table:
    from ssd_tune.results.evidence import INT8_SUFFIX, ROLE_NAMES

    rows = [(each, each.results[index]) for each in evidence.contenders]
    limited = any(each.meets_limits is not None for each, _ in rows)
    metered = any(result.speed.joules_per_token for _, result in rows)
    timed = any(result.speed.samples for _, result in rows)
    headers = ["tok/s", "× AR", "per device"]
    if limited:
        headers += ["p99 TTFT", "p99 TPOT"]
    if metered:
        headers.append("J/token")
    drafts_differ = len({each.draft for each, _ in rows} - {None}) > 1
    table = Table(
        *(Column(header, overflow="fold") for header in ("", "Config", "Devices")),
        *(Column(header, justify="right", overflow="fold") for header in (*headers, "Output")),
        title=f"Concurrency {concurrency}: "
        + ("held-out prompts, 95% intervals" if timed else "from the trials"),
        title_justify="left",
        box=None,
    )
    for each, result in rows:
        speed = result.speed
        cells = [speed.tokens_per_second.text(), result.speedup.text(2) if result.speedup else "-"]
        if each.role == "ar":
            cells[1] = "1.00"
        cells.append(f"{result.tokens_per_second_per_device:.1f}")
        if limited:
            cells += [_p99(speed.ttft), _p99(speed.tpot)]
        if metered:
            cells.append(f"{speed.joules_per_token:.2f}" if speed.joules_per_token else "-")
        strategy = each.policy.at(concurrency)
        label = strategy.label
        if each.draft and strategy.lookahead and drafts_differ:
            label += f", {each.draft.rpartition('/')[2]}"
        elif each.draft and strategy.lookahead and each.draft.endswith(INT8_SUFFIX):
            label += ", int8"
        style = "bold" if each.role == "winner" else None
        table.add_row(
            ROLE_NAMES[each.role], label, str(each.placement), *cells, _OUTPUTS[each.outputs], style=style
        )
    return table


def _p99(seconds: Percentiles | None) -> str:
    return f"{1000 * seconds.p99:.1f} ms" if seconds else "-"


def _next_steps(record: SearchRecord, settings: Settings) -> list[str]:
    lines = [f"Report: {settings.out / 'report.html'}"]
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
    return lines
