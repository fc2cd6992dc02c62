"""Turns Ctrl-C, SIGTERM and SIGHUP into one KeyboardInterrupt, which ends measuring but not writing."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from ssd_kernels.system import STOP_SIGNALS


class Interrupts:
    def __init__(self) -> None:
        self._armed = True

    def disarm(self) -> None:
        """Ignores signals from now on. Until then, the first one raises KeyboardInterrupt."""
        self._armed = False

    @contextmanager
    def armed(self) -> Iterator[None]:
        """Lets a signal end the block, though they were being ignored."""
        self._armed = True
        try:
            yield
        finally:
            self.disarm()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Handles the signals inside the block. Off the main thread it cannot, so the search runs on."""
        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in STOP_SIGNALS:
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        restore.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._armed:
            self.disarm()
            raise KeyboardInterrupt
