"""`ssd-tune diff`: what differs between two tuned configs, from any machines."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from rich import box
from rich.table import Column, Table

from ssd_tune.cli.terminal import Terminal
from ssd_tune.settings import Positional


@dataclass(frozen=True, kw_only=True)
class Settings:
    first: Annotated[Path, Positional()]
    """A tuned.json, or the folder of a search."""
    second: Annotated[Path, Positional()]
    """The one to compare it with."""


def run(settings: Settings, terminal: Terminal) -> int:
    from ssd_runtime.frozen import read_frozen
    from ssd_tune.compare.diff import differences

    files = [path / "tuned.json" if path.is_dir() else path for path in (settings.first, settings.second)]
    found = differences(*(read_frozen(file, allow=["digest"]) for file in files))
    columns = (Column(title, overflow="fold") for title in ("", *map(str, files)))
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for each in found:
        table.add_row(each.key, *map(_cell, (each.first, each.second), each.notes))
    terminal.show(table if found else "The two configs are the same.")
    terminal.document({"first": files[0], "second": files[1], "same": not found, "differences": found})
    return 0


def _cell(value: object, note: str) -> str:
    return f"{_text(value)} ({note})" if note else _text(value)


def _text(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, str) and re.fullmatch("[0-9a-f]{32,}", value):
        return f"{value[:12]}…"
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)
