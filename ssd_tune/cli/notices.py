"""Shows what the libraries warn and log as plain lines, each warning once."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from ssd_tune.cli.terminal import Terminal

_LOGGERS = ("ssd_kernels", "ssd_runtime", "ssd_tune", "matplotlib")


class _Notices(logging.Handler):
    def __init__(self, terminal: Terminal) -> None:
        super().__init__(logging.WARNING)
        self._terminal = terminal
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        self._once(f"{record.levelname.lower()}: {self.format(record)}")

    def show_warning(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        self._once(f"warning: {message}")

    def _once(self, text: str) -> None:
        if text not in self._seen:
            self._seen.add(text)
            self._terminal.note(text)


@contextmanager
def plain_notices(terminal: Terminal) -> Iterator[None]:
    notices = _Notices(terminal)
    with warnings.catch_warnings():
        warnings.showwarning = notices.show_warning
        for name in _LOGGERS:
            logging.getLogger(name).addHandler(notices)
        try:
            yield
        finally:
            for name in _LOGGERS:
                logging.getLogger(name).removeHandler(notices)
