"""Rank 0's side of the group."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress

import torch
from torch import Tensor
from torch._C._distributed_c10d import Store

from ssd_runtime.errors import EngineError
from ssd_runtime.placement import Device
from ssd_runtime.ranks.collectives import Collectives
from ssd_runtime.ranks.protocol import Crew, Kind
from ssd_runtime.ranks.watch import Watch
from ssd_runtime.spec import Options
from ssd_runtime.workers.link import LinkError

_GRACE = 0.5  # seconds for the watch to learn which rank is to blame


class Leader:
    rank = 0

    def __init__(self, crew: Crew, device: Device, options: Options) -> None:
        self.size, self.pids = len(crew.members) + 1, crew.pids
        self._crew, self._device, self._options = crew, torch.device(device.name), options
        self._collectives: Collectives | None = None
        self._meetings = 0
        self._watch = Watch(crew.members, options, self._abort)

    def all_gather(self, parts: Tensor, part: Tensor) -> None:
        self._collect(lambda collectives: collectives.all_gather(parts, part))

    def all_reduce(self, part: Tensor) -> None:
        self._collect(lambda collectives: collectives.all_reduce(part))

    def send(self, kind: int, *parts: bytes) -> None:
        self.check()
        self._broadcast(kind, *parts)

    def receive(self) -> None:
        raise EngineError("Rank 0 follows no other rank.")

    def barrier(self) -> None:
        self._watch.loading = True
        self._await_others()
        if self._collectives is None:
            store, name = self._crew.open_store()
            self._broadcast(Kind.GO, name.encode())
            self._await_others()
            self._crew.store_is_open()
            self._broadcast(Kind.GO)
            self._collectives = self._connect(store)
            self._await_others()
        self._broadcast(Kind.GO)

    def await_step(self) -> None:
        if self._device.type == "cuda":
            self.await_device(torch.cuda.current_stream(self._device).query)

    def await_device(self, finished: Callable[[], bool]) -> None:
        """Polls, because a blocking wait would never end if a collective hung."""
        timeout = self._options.rank_timeout
        deadline = time.monotonic() + timeout
        while not finished():
            self._watch.check()
            if time.monotonic() > deadline and not finished():
                raise self._watch.fail(
                    EngineError(f"A step waited {timeout:g} s for the other target ranks.")
                )
            time.sleep(0)
        self._watch.check()  # an aborted collective finishes too, with wrong values

    def check(self) -> None:
        self._watch.loading = False
        self._watch.check()

    def close(self) -> None:
        self._watch.stop()
        for member in self._crew.members:
            with suppress(LinkError):
                member.link.send(Kind.CLOSE, timeout=0.1)
        self._crew.close()
        if self._collectives:
            self._collectives.close()

    def _await_others(self) -> None:
        self._meetings += 1
        self._watch.await_arrivals(self._meetings)

    def _broadcast(self, kind: int, *parts: bytes) -> None:
        for member in self._crew.members:
            try:
                member.link.send(kind, *parts, timeout=self._options.rank_timeout)
            except LinkError as error:
                raise self._watch.fail(EngineError(f"The {member.name} {error}."), _GRACE) from None

    def _connect(self, store: Store) -> Collectives:
        """On a thread that can be abandoned: nothing interrupts the wait for a rank that dies meanwhile."""
        result: Future[Collectives] = Future()

        def connect() -> None:
            try:
                result.set_result(
                    Collectives(store, 0, self.size, self._device, self._crew.address, self._options)
                )
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=connect, name="ssd-connect", daemon=True).start()
        deadline = time.monotonic() + self._options.load_timeout
        while not wait([result], 0.05).done and time.monotonic() < deadline:
            self._watch.check()
        try:
            return result.result(0)
        except Exception as error:
            cause = str(error) or "it took longer than load_timeout"
            raise self._watch.fail(EngineError(f"The target ranks cannot connect: {cause}"), _GRACE) from None

    def _collect(self, operation: Callable[[Collectives], None]) -> None:
        if self._collectives is None:
            raise EngineError("The target ranks must pass a barrier before their first step.")
        self._watch.check()
        try:
            operation(self._collectives)
        except RuntimeError as error:
            lost = EngineError(f"A target rank did not take part in a step: {error}")
            raise self._watch.fail(lost, _GRACE) from None

    def _abort(self) -> None:
        if self._collectives:
            self._collectives.abort()
