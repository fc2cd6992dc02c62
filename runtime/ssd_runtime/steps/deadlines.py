"""Deadlines for calls that block on the device, which only another thread can end."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ssd_runtime.errors import EngineError
from ssd_runtime.steps.rank_group import RankGroup


@contextmanager
def on_deadline(seconds: float, action: Callable[[], None]) -> Iterator[threading.Event]:
    """Calls `action` on another thread if the block lasts over `seconds`. The event tells whether it did."""
    expired = threading.Event()

    def expire() -> None:
        expired.set()
        action()

    timer = threading.Timer(seconds, expire)
    timer.name, timer.daemon = "ssd-deadline", True
    timer.start()
    try:
        yield expired
    finally:
        timer.cancel()
        timer.join()


@contextmanager
def failing_after(seconds: float, group: RankGroup | None, message: str) -> Iterator[None]:
    """Fails the group if the block lasts over `seconds`, which ends its waits for the other ranks."""
    if group is None:
        yield
        return
    try:
        with on_deadline(seconds, lambda: group.fail(message)) as expired:
            yield
    finally:
        if expired.is_set():  # whatever else the block raised is a consequence
            raise EngineError(message) from None
