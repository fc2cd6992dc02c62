"""`ssd-tune search`: tune, freeze, and show the table."""

import signal
import time

from ssd_tune.cli.terminal import Terminal
from ssd_tune.search.settings import SearchSettings

Settings = SearchSettings


def run(settings: Settings, terminal: Terminal) -> int:
    started = time.monotonic()
    with terminal.progress("Planning") as update:
        from ssd_tune.cli.search_results import next_steps, results
        from ssd_tune.search.passes.freeze.files import report_path
        from ssd_tune.search.pipeline import run_search

        record = run_search(settings, terminal.command, update, terminal.config_dir, started)
    for warning in record.evidence.warnings:
        terminal.note(f"warning: {warning}")
    terminal.show(*results(record), "", *next_steps(record, report_path(settings.out, record)))
    terminal.document(record)
    if record.interrupted:
        return 128 + signal.SIGINT
    return 1 if record.limits_met is False else 0
