"""`ssd-tune report`: rebuild a search's HTML report from its record, on any machine."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from ssd_tune.cli.terminal import Terminal
from ssd_tune.settings import Positional


@dataclass(frozen=True, kw_only=True)
class Settings:
    dir: Annotated[Path, Positional()]
    """The folder that a search wrote, or the report.json in it."""
    out: Path | None = None
    """The folder for report.html. By default, the record's own."""


def run(settings: Settings, terminal: Terminal) -> int:
    from ssd_tune.results.search_record import read_record, record_json

    record = read_record(settings.dir)

    from ssd_tune.cli.search_results import results
    from ssd_tune.report.search import write_report
    from ssd_tune.wording import printable

    folder = settings.dir if settings.dir.is_dir() else settings.dir.parent
    path = write_report(record, settings.out or folder)
    warnings = (f"Caution: {printable(each, 1000)}" for each in record.evidence.warnings)
    terminal.show(*results(record), *warnings, f"Report: {path}")
    terminal.document(json.loads(record_json(record)))
    return 0
