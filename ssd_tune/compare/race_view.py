"""Draws runs side by side, and plays them back at their true pace."""

import time
from collections.abc import Callable, Sequence

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ssd_runtime.wording import counted
from ssd_tune.compare.race import Run

_COPIED = "underline cyan"
_FRAME = 1 / 30
_FRAME_LINES = 13  # of a table, beside its text


def columns(runs: Sequence[Run], seconds: float, console: Console, lines: int | None = None) -> Table:
    """Returns a table of each run's figures and text at `seconds`. `lines` keeps only the text's end."""
    table = Table(box=box.ROUNDED, expand=True, show_lines=True)
    figures, answers = [], []
    for run in runs:
        snapshot = run.at(seconds)
        table.add_column(Text(f"{run.setting}\n{run.placement}"), ratio=1, overflow="fold")
        done = snapshot is run.snapshots[-1]
        figure = Text(f"{snapshot.tokens_per_second:.1f} tok/s", style="bold green" if done else "bold")
        clock = f"{counted(snapshot.tokens, 'token')} in {min(seconds, run.snapshots[-1].seconds):.1f} s"
        lookups = f"{counted(snapshot.hits, 'hit')}, {counted(snapshot.misses, 'miss')}"
        cache = lookups if run.mode == "ssd" else "no speculation cache"
        figure = Text.assemble(figure, f"\n{clock}\n{counted(snapshot.rounds, 'round')}")
        if run.copies:
            figure = Text.assemble(figure, ", ", (f"{snapshot.copied} copied", _COPIED))
        figures.append(Text.assemble(figure, f"\n{cache}"))
        answer = Text("".join(c if c.isprintable() or c in "\n\t" else "�" for c in snapshot.text))
        for start, end in snapshot.copied_text:
            answer.stylize(_COPIED, start, end)
        if lines is not None:
            answer = Text("\n").join(answer.wrap(console, max(1, console.width // len(runs) - 4))[-lines:])
        answers.append(answer)
    table.add_row(*figures)
    table.add_row(*answers)
    return table


def play_back(
    runs: Sequence[Run],
    console: Console,
    clock: Callable[[], float] = time.perf_counter,
    sleep: Callable[[float], None] = time.sleep,
) -> None:
    end, start = max(run.snapshots[-1].seconds for run in runs), clock()
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while (seconds := clock() - start) < end:
            live.update(columns(runs, seconds, console, max(1, console.height - _FRAME_LINES)), refresh=True)
            sleep(_FRAME)
