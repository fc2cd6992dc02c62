"""Sends a command's results to stdout, and its progress and warnings to stderr."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, TextIO

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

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


class Terminal:
    """A command's output. It calls both `show` and `document`, and `json=` decides which reaches stdout."""

    def __init__(
        self,
        stdout: TextIO,
        stderr: TextIO,
        *,
        json: bool = False,
        command: str = "",
        config_dir: Path | None = None,
    ) -> None:
        self.json = json
        self.config_dir = config_dir
        self.command = command
        """The command line as typed, quoted for a shell. It may hold a password."""
        self.out = _console(stdout)
        self.err = _console(stderr)

    def show(self, *parts: RenderableType) -> None:
        """Prints results for people: lines of text and tables."""
        if not self.json:
            for part in parts:
                self.out.print(part, soft_wrap=isinstance(part, str | Text))

    def stream(self, text: str) -> None:
        """Prints text for people, at once and unchanged."""
        if not self.json:
            self.out.file.write(text)
            self.out.file.flush()

    def document(self, content: object) -> None:
        """Prints the one JSON document. It may hold dataclasses and paths; NaN and infinity become null."""
        from pydantic_core import to_jsonable_python  # here, so that --help needs no pydantic

        if self.json:
            plain = to_jsonable_python(content, inf_nan_mode="null", fallback=str)
            self.out.file.write(json.dumps(plain, indent=2) + "\n")
            self.out.file.flush()

    def note(self, text: str) -> None:
        self.err.print(text, soft_wrap=True)

    @contextmanager
    def progress(self, text: str) -> Iterator[Update]:
        """Shows progress as a live line on a terminal, or as a plain line every few seconds when piped."""
        if not self.err.is_terminal:
            yield self._plain_progress(text)
            return
        label = TextColumn("{task.description}", markup=False, table_column=Column(ratio=1))
        columns = SpinnerColumn(), BarColumn(16), TimeElapsedColumn(), label
        # Redrawing takes time from the cores that are being measured, so it is rare.
        with Progress(
            *columns, console=self.err, transient=True, expand=True, refresh_per_second=2
        ) as display:
            task = display.add_task(text, total=None)

            def update(text: str, fraction: float | None = None) -> None:
                display.update(
                    task, description=text, completed=fraction, total=None if fraction is None else 1
                )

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
