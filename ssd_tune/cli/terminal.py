"""Sends a command's results to stdout, and its progress and warnings to stderr."""

import json
import logging
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Protocol, TextIO

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

OUR_LOGGERS = ("ssd_kernels", "ssd_runtime", "ssd_tune")
COMPACT: dict[str, Any] = {"box": box.SIMPLE_HEAD, "collapse_padding": True, "pad_edge": False}
"""A table's style."""
_PIPED_WIDTH = 200  # wide enough that no table is cut
_PIPED_PROGRESS_SECONDS = 5.0


class Update(Protocol):
    def __call__(self, text: str, fraction: float | None = None) -> None: ...


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit by itself, with a status that means a failed run


def _console(stream: TextIO) -> Console:
    """Returns a console that prints strings as they are. For a style, pass it a `rich.text.Text`."""
    tty = stream.isatty()
    width = None if tty else _PIPED_WIDTH
    return _Console(file=stream, force_terminal=tty, width=width, markup=False, emoji=False, highlight=False)


class _LogLines(logging.Handler):
    def __init__(self, write: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        self._write(f"{record.levelname.lower()}: {self.format(record)}")


def table_of(rows: Sequence[Mapping[str, str | None]], left: Collection[str], **style: Any) -> Table:
    """Returns a table of rows that map titles to cells. The columns in `left` are not aligned right.

    None is shown as a dash, and a column that holds only None is left out.
    """
    titles = [title for title in rows[0] if any(row[title] is not None for row in rows)]
    table = Table(**style)
    for title in titles:
        table.add_column(title, justify="left" if title in left else "right", overflow="fold")
    for row in rows:
        table.add_row(*("-" if row[title] is None else row[title] for title in titles))
    return table


@dataclass(repr=False)
class Terminal:
    """A command's output. It calls both `show` and `document`, and `json=` decides which reaches stdout."""

    stdout: TextIO
    stderr: TextIO
    json: bool = False
    command: str = ""
    """The command line as typed, quoted for a shell. It may hold a password."""
    config_dir: Path | None = None

    def __post_init__(self) -> None:
        self.out = _console(self.stdout)
        self.err = _console(self.stderr)

    def show(self, *parts: RenderableType) -> None:
        """Prints results for people: lines of text and tables."""
        if not self.json:
            for part in parts:
                self.out.print(part, soft_wrap=isinstance(part, str | Text))

    def stream(self, text: str) -> None:
        """Prints text for people, at once and unchanged."""
        if not self.json:
            print(text, end="", file=self.stdout, flush=True)

    def document(self, content: object) -> None:
        """Prints the one JSON document. It may hold dataclasses and paths; NaN and infinity become null."""
        from pydantic_core import to_jsonable_python  # here, so that --help needs no pydantic

        if self.json:
            plain = to_jsonable_python(content, inf_nan_mode="null", fallback=str)
            print(json.dumps(plain, indent=2), file=self.stdout, flush=True)

    def note(self, text: str) -> None:
        self.err.print(text, soft_wrap=True)

    @contextmanager
    def plain_warnings(self) -> Iterator[None]:
        """Shows what the libraries warn and log as plain lines, each warning once."""
        note_once = cache(self.note)
        handler = _LogLines(note_once)
        loggers = [logging.getLogger(name) for name in (*OUR_LOGGERS, "matplotlib")]
        with warnings.catch_warnings(), ExitStack() as cleanup:
            warnings.showwarning = lambda message, *_, **__: note_once(f"warning: {message}")
            for logger in loggers:
                logger.addHandler(handler)
                cleanup.callback(logger.removeHandler, handler)
            yield

    @contextmanager
    def progress(self, text: str) -> Iterator[Update]:
        """Shows progress as a live line on a terminal, or as a plain line every few seconds when piped."""
        if not self.err.is_terminal:
            yield self._plain_progress(text)
            return
        label = TextColumn("{task.description}", markup=False, table_column=Column(ratio=1))
        columns = SpinnerColumn(), BarColumn(16), TimeElapsedColumn(), label
        # Redrawing takes time from the cores that are being measured, so it is rare.
        display = Progress(*columns, console=self.err, transient=True, expand=True, refresh_per_second=2)
        task = display.add_task(text, total=None)

        def update(text: str, fraction: float | None = None) -> None:
            display.update(task, description=text, completed=fraction, total=None if fraction is None else 1)

        with display:
            yield update

    def _plain_progress(self, first: str) -> Update:
        self.note(first)
        last_text, last_time = first, time.monotonic()

        def update(text: str, fraction: float | None = None) -> None:
            nonlocal last_text, last_time
            if text != last_text and time.monotonic() - last_time >= _PIPED_PROGRESS_SECONDS:
                last_text, last_time = text, time.monotonic()
                self.note(text if fraction is None else f"[{min(fraction, 1):4.0%}] {text}")

        return update
