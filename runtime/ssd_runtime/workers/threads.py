"""Calls that may outlast those who wait for them, as a load does, or a call into a hung GPU's driver."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Starts `work` on a daemon thread. It cannot be cancelled, and never keeps the process alive."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="ssd-call", daemon=True).start()
    return future


def result_within(future: Future[T], seconds: float, otherwise: T) -> T:
    try:
        return future.result(seconds)
    except TimeoutError:
        return otherwise
