"""The thread that owns an engine's core. Every other thread talks to it through one queue."""

import gc
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import TypeVar

from ssd_runtime.errors import EngineError, InputError, Overloaded
from ssd_runtime.loop.core import Core
from ssd_runtime.outputs import Status
from ssd_runtime.requests.request import Request

log = logging.getLogger(__name__)
T = TypeVar("T")
_IDLE_POLL = 0.1  # seconds between looks at the workers
_CLOSED = "The engine is closed."


class EngineThread:
    _status: Status

    def __init__(self, load: Callable[[], Core], max_requests: int | None) -> None:
        """Starts loading; `await_loaded` gives the result. `max_requests` bounds those that run or wait."""
        self._max_requests, self._process = max_requests, os.getpid()
        self._inbox: SimpleQueue[Callable[[Core], None]] = SimpleQueue()
        self._lock = threading.Lock()
        self._failure: str | None = None
        self._arriving = 0  # requests still in the inbox
        self._loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._main, args=(load,), name="ssd-engine", daemon=True)
        self._thread.start()

    def await_loaded(self) -> None:
        self._loaded.result()

    def status(self) -> Status:
        with self._lock:
            return replace(self._status, failure=self._failure, waiting=self._status.waiting + self._arriving)

    def submit(self, requests: Sequence[Request]) -> None:
        def enqueue(core: Core) -> None:
            core.scheduler.waiting.extend(requests)
            with self._lock:
                self._arriving -= len(requests)
                self._status = core.status()

        with self._lock:
            self._check_alive()
            held = self._status.running + self._status.waiting + self._arriving
            if self._max_requests is not None and held + len(requests) > self._max_requests:
                raise Overloaded(
                    f"The engine holds {held} of at most {self._max_requests} requests and has no room for "
                    f"{len(requests)} more. Retry later, or raise max_queue."
                )
            self._arriving += len(requests)
            self._inbox.put(enqueue)

    def cancel(self, requests: Sequence[Request]) -> None:
        def drop(core: Core) -> None:
            for request in requests:
                core.loop.cancel(request)

        self._inbox.put(drop)

    def call(self, action: Callable[[Core], T], *, stop_on_error: bool = False) -> T:
        """Runs `action` between two steps, and returns or raises what it does."""
        result: Future[T] = Future()

        def run(core: Core) -> None:
            try:
                self._check_alive()
                result.set_result(action(core))
            except Exception as error:
                if stop_on_error:
                    self._stop(f"The engine has stopped: {error}")
                result.set_exception(error)

        if threading.current_thread() is self._thread:
            raise InputError(
                "A request's receiver cannot wait for its own engine. Hand the work to a thread."
            )
        with self._lock:
            self._check_alive()
            self._inbox.put(run)
        return result.result()

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        self._stop(_CLOSED)
        if self._loaded.done() and threading.current_thread() is not self._thread:
            self._thread.join()
            gc.collect()  # captured steps hold the weights in reference cycles

    def _check_alive(self) -> None:
        if os.getpid() != self._process:
            raise EngineError("This engine was loaded before the process forked. Load it in each worker.")
        if self._failure:
            raise EngineError(self._failure)

    def _stop(self, reason: str) -> None:
        # No lock: the garbage collector may close an engine from a thread that already holds it.
        self._failure = self._failure or reason
        self._inbox.put(lambda core: None)

    def _main(self, load: Callable[[], Core]) -> None:
        try:
            core = load()
        except BaseException as error:
            self._loaded.set_exception(error)
            return
        self._publish(core)
        self._loaded.set_result(None)
        try:
            while not self._failure:
                self._step(core)
        except Exception as error:
            log.error("The engine has stopped: %s", error, exc_info=not isinstance(error, EngineError))
            self._stop(f"The engine has stopped and must be loaded again: {error}")
        finally:
            with self._lock:
                pass  # whoever saw the engine alive has now finished with the inbox
            self._drain(core, 0)
            core.loop.fail_all(EngineError(self._failure))
            self._publish(core)
            core.close()

    def _step(self, core: Core) -> None:
        self._drain(core, _IDLE_POLL if core.idle else 0)
        if self._failure:
            return
        core.poll()
        self._publish(core)
        core.loop.step()
        self._publish(core)

    def _drain(self, core: Core, wait: float) -> None:
        try:
            self._inbox.get(wait > 0, wait)(core)
            for _ in range(self._inbox.qsize()):
                self._inbox.get_nowait()(core)
        except Empty:
            pass

    def _publish(self, core: Core) -> None:
        """Updates the status, then delivers outputs, so that a caller with an output sees its pages free."""
        self._status = core.status()
        core.loop.deliver()
