"""Calls that may never return, as calls into a driver do once its GPU has hung."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def start(work: Callable[[], T]) -> Future[T]:
    """Runs `work` on a daemon thread, which unlike an executor's does not keep the process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def outcome(future: Future[T], seconds: float, otherwise: T) -> T:
    try:
        return future.result(seconds)
    except TimeoutError:
        return otherwise
