"""Ctrl-C and a scheduler's SIGTERM end the measuring, but never the writing of the results."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType


class Interrupts:
    def __init__(self) -> None:
        self.armed = True
        """While this holds, the first signal raises KeyboardInterrupt."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Only the main thread can take signals; a search on another runs to its end."""
        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        restore.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.armed:
            self.armed = False
            raise KeyboardInterrupt
