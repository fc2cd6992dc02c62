"""Shows which fields of a workload were read, and how long its prompts are."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ssd_tune.cli.terminal import Terminal


class _Summaries(logging.Handler):
    def __init__(self, terminal: Terminal) -> None:
        super().__init__()
        self._terminal = terminal

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.INFO:  # the terminal shows warnings by itself
            self._terminal.note(record.getMessage())


@contextmanager
def showing_workload(terminal: Terminal) -> Iterator[None]:
    """Shows the summary that is logged when a workload is tokenised."""
    logger, handler = logging.getLogger("ssd_tune.workloads"), _Summaries(terminal)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
