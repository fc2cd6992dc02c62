"""The thread on rank 0 that listens to the other ranks, and notices one that dies, fails or falls silent.

It has to be a thread: under NCCL, the engine's own may be stuck waiting for the device.
"""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from ssd_runtime.errors import EngineError, InputError, OutOfMemory
from ssd_runtime.ranks.protocol import CollectiveFailed, FollowerHandle, RankMessage
from ssd_runtime.spec import Options
from ssd_runtime.workers.link import LinkError

_POLL_SECONDS = 0.02
_LEAST_LOADING_SILENCE = 120.0  # importing and compiling can keep a rank's heartbeat from running
_RAISED = {error.__name__: error for error in (InputError, OutOfMemory)}


class RankMonitor:
    def __init__(
        self, followers: Sequence[FollowerHandle], options: Options, on_failure: Callable[[], None]
    ) -> None:
        self._followers, self._options, self._on_failure = followers, options, on_failure
        self.loading = True
        self._silence = [0.0] * len(followers)
        self._arrivals = [0] * len(followers)
        self._values: list[Any] = [None] * len(followers)
        self._failure: Exception | None = None
        self._changed, self._stopped = threading.Condition(), threading.Event()
        self._thread = threading.Thread(target=self._listen, name="ssd-ranks", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def fail(self, error: Exception, grace: float = 0) -> Exception:
        """Records and returns the group's failure: one found within `grace` seconds, or else `error`."""
        with self._changed:
            self._changed.wait_for(lambda: self._failure is not None, grace)
            self._failure = failure = self._failure or error
            self._changed.notify_all()
        self._on_failure()
        return failure

    def await_arrivals(self, count: int) -> list[Any]:
        """Waits until every rank has reached its barrier number `count`, and returns the values they sent."""
        timeout = self._options.load_timeout
        with self._changed:
            self._changed.wait_for(lambda: self._failure or min(self._arrivals) >= count, timeout)
        self.check()
        for follower, arrivals in zip(self._followers, self._arrivals, strict=True):
            if arrivals < count:
                message = f"The {follower.name} was not ready after {timeout:g} s. Raise load_timeout."
                raise self.fail(EngineError(message))
        return list(self._values)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _listen(self) -> None:
        before = time.monotonic()
        while self._failure is None and not self._stopped.wait(_POLL_SECONDS):
            now = time.monotonic()
            elapsed, before = min(now - before, 0.5), now  # a pause of this process is not silence
            found = [self._poll(index, elapsed) for index in range(len(self._followers))]
            if errors := [error for error in found if error is not None]:
                causes = [error for error in errors if not isinstance(error, CollectiveFailed)]
                self.fail(causes[0] if causes else errors[0])

    def _poll(self, index: int, elapsed: float) -> Exception | None:
        follower, limit = self._followers[index], self._options.rank_timeout
        self._silence[index] += elapsed
        try:
            while follower.link.readable():
                message = follower.link.receive(limit)
                self._silence[index] = 0
                if message.kind == RankMessage.ARRIVED:
                    with self._changed:
                        self._values[index] = message.json()
                        self._arrivals[index] += 1
                        self._changed.notify_all()
                elif message.kind == RankMessage.COLLECTIVE_FAILED:
                    cause = message.json()
                    return CollectiveFailed(f"The {follower.name} lost contact with the other ranks: {cause}")
                elif message.kind == RankMessage.FULL_DISK:
                    return OSError(*message.json())
                elif message.kind == RankMessage.RAISED:
                    name, text = message.json()
                    return _RAISED.get(name, EngineError)(f"The {follower.name} failed: {text}")
        except LinkError as error:
            return EngineError(f"The {follower.name} {follower.death() or error}.")
        if self.loading:
            limit = max(limit, min(_LEAST_LOADING_SILENCE, self._options.load_timeout))
        if self._silence[index] >= limit:
            return EngineError(f"The {follower.name} was silent for {limit:g} s.")
        return None
