"""The thread on rank 0 that listens to the other ranks, and notices one that dies, fails or falls silent.

It has to be a thread: under NCCL, the engine's own may be stuck waiting for the device.
"""

import threading
import time
from collections.abc import Callable, Sequence

from ssd_runtime.errors import EngineError, InputError, OutOfMemory
from ssd_runtime.ranks.protocol import Kind, Member
from ssd_runtime.spec import Options
from ssd_runtime.workers.link import LinkError

_TICK = 0.02
_LEAST_LOADING_SILENCE = 120.0  # importing and compiling can keep a rank's heartbeat from running
_RAISED = {error.__name__: error for error in (InputError, OutOfMemory)}


class _CutOff(EngineError):
    """A consequence of another rank's failure."""


class Watch:
    def __init__(self, members: Sequence[Member], options: Options, on_failure: Callable[[], None]) -> None:
        self._members, self._options, self._on_failure = members, options, on_failure
        self.loading = True
        self._silence = [0.0] * len(members)
        self._arrivals = [0] * len(members)
        self._failure: Exception | None = None
        self._changed, self._stopped = threading.Condition(), threading.Event()
        self._thread = threading.Thread(target=self._listen, name="ssd-ranks", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def fail(self, error: Exception, grace: float = 0) -> Exception:
        """The group's failure: `error`, unless its cause is known, or is found within `grace` seconds."""
        with self._changed:
            self._changed.wait_for(lambda: self._failure is not None, grace)
            self._failure = failure = self._failure or error
            self._changed.notify_all()
        self._on_failure()
        return failure

    def await_arrivals(self, count: int) -> None:
        """Until every rank has reached its barrier number `count`."""
        timeout = self._options.load_timeout
        with self._changed:
            self._changed.wait_for(lambda: self._failure or min(self._arrivals) >= count, timeout)
        self.check()
        for member, arrivals in zip(self._members, self._arrivals, strict=True):
            if arrivals < count:
                message = f"The {member.name} was not ready after {timeout:g} s. Raise load_timeout."
                raise self.fail(EngineError(message))

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _listen(self) -> None:
        before = time.monotonic()
        while self._failure is None and not self._stopped.wait(_TICK):
            now = time.monotonic()
            elapsed, before = min(now - before, 0.5), now  # time that we slept through is nobody's silence
            found = [self._hear(index, elapsed) for index in range(len(self._members))]
            if errors := [error for error in found if error is not None]:
                self.fail(min(errors, key=lambda error: isinstance(error, _CutOff)))

    def _hear(self, index: int, elapsed: float) -> Exception | None:
        member, limit = self._members[index], self._options.rank_timeout
        self._silence[index] += elapsed
        try:
            while member.link.readable():
                message = member.link.receive(limit)
                self._silence[index] = 0
                if message.kind == Kind.ARRIVED:
                    with self._changed:
                        self._arrivals[index] += 1
                        self._changed.notify_all()
                elif message.kind == Kind.CUT_OFF:
                    return _CutOff(f"The {member.name} lost contact with the other ranks: {message.json()}")
                elif message.kind == Kind.RAISED:
                    name, text = message.json()
                    return _RAISED.get(name, EngineError)(f"The {member.name} failed: {text}")
        except LinkError as error:
            return EngineError(f"The {member.name} {member.death() or error}.")
        if self.loading:
            limit = max(limit, min(_LEAST_LOADING_SILENCE, self._options.load_timeout))
        if self._silence[index] >= limit:
            return EngineError(f"The {member.name} was silent for {limit:g} s.")
        return None
