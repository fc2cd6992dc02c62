"""Rank 0's side of the group."""

import os
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Store

from ssd_kernels.backend import Backend
from ssd_kernels.peers import PeerBuffers
from ssd_runtime.errors import EngineError
from ssd_runtime.placement import Device
from ssd_runtime.ranks.collective_check import CHECK_SECONDS, check_collectives, remedy
from ssd_runtime.ranks.collectives import Collectives
from ssd_runtime.ranks.monitor import RankMonitor
from ssd_runtime.ranks.peer_memory import PeerMemory
from ssd_runtime.ranks.protocol import UNMAP_SECONDS, Followers, RankMessage, arrives
from ssd_runtime.spec import Options
from ssd_runtime.workers.link import LinkError
from ssd_runtime.workers.messages import encode_json
from ssd_runtime.workers.threads import in_thread

_GRACE = 0.5  # seconds for the monitor to learn which rank failed first
_CONNECT_SECONDS = 120.0


class Leader:
    rank = 0

    def __init__(self, followers: Followers, device: Device, options: Options) -> None:
        self.size, self.pids = len(followers.handles) + 1, followers.pids
        self._followers, self._device, self._options = followers, torch.device(device.name), options
        self._cores = device.pinned_cores
        self._collectives: Collectives | None = None
        self._barriers, self._memory = 0, PeerMemory(self, followers.one_machine and options.fast_paths)
        self._monitor = RankMonitor(followers.handles, options, self._abort)

    def connect(self, backend: Backend, hidden: int) -> PeerBuffers | None:
        self.barrier()
        check_collectives(self, backend, max(CHECK_SECONDS, self._options.rank_timeout))
        return self._memory.open(backend, hidden)

    def all_gather(self, parts: Tensor, part: Tensor) -> None:
        self._run_collective(lambda collectives: collectives.all_gather(parts, part))

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        self._run_collective(lambda collectives: collectives.all_to_all(received, sent))

    def all_reduce(self, part: Tensor) -> None:
        self._run_collective(lambda collectives: collectives.all_reduce(part))

    def send(self, kind: int, *parts: bytes) -> None:
        self.check()
        self._broadcast(kind, *parts)

    def barrier(self) -> None:
        if self._collectives is None:
            self.exchange(None)  # the store's file exists only while the others open it
            store, name = self._followers.open_store()
            self.exchange(name)
            self.exchange(None)
            self._followers.store_is_open()
            self._collectives = self._open_collectives(store)
        self.exchange(None)

    def exchange(self, value: Any) -> list[Any]:
        self._monitor.loading = True
        self._barriers += 1
        values = [value, *self._monitor.await_arrivals(self._barriers)]
        self._broadcast(RankMessage.RELEASE, encode_json(values))
        return values

    def await_step(self) -> None:
        if self._device.type == "cuda":
            self.await_device(torch.cuda.current_stream(self._device).query)
        else:
            self._monitor.check()

    def await_device(self, finished: Callable[[], bool]) -> None:
        """Waits until `finished()`. It polls, because a blocking wait never ends if a collective hangs."""
        timeout = self._options.rank_timeout
        deadline = time.monotonic() + timeout
        while not finished():
            self._monitor.check()
            if time.monotonic() > deadline and not finished():
                late = EngineError(f"A step waited {timeout:g} s for the other target ranks.")
                raise self._monitor.fail(late)
            time.sleep(0)
        self._monitor.check()  # an aborted collective finishes too, with wrong values

    def fail(self, message: str) -> None:
        self._monitor.fail(EngineError(message))

    def check(self) -> None:
        self._monitor.loading = False
        self._monitor.check()

    def close(self) -> None:
        self._monitor.stop()
        self._memory.stop()
        self._memory.unmap()
        self._send_to_reachable(RankMessage.CLOSE)
        links, deadline = [each.link for each in self._followers.handles], time.monotonic() + UNMAP_SECONDS
        unmapped = self._memory.held and all(arrives(link, RankMessage.UNMAPPED, deadline) for link in links)
        if unmapped:
            self._send_to_reachable(RankMessage.RELEASE)
        self._followers.close()
        if self._collectives:
            self._collectives.close()
        if unmapped or self.pids:  # our own workers are dead by now, but torchrun's may still map it
            self._memory.free()

    def _send_to_reachable(self, kind: RankMessage) -> None:
        for follower in self._followers.handles:
            with suppress(LinkError):
                follower.link.send(kind, timeout=0.1)

    def _broadcast(self, kind: int, *parts: bytes) -> None:
        for follower in self._followers.handles:
            try:
                follower.link.send(kind, *parts, timeout=self._options.rank_timeout)
            except LinkError as error:
                raise self._monitor.fail(EngineError(f"The {follower.name} {error}."), _GRACE) from None

    def _open_collectives(self, store: Store) -> Collectives:
        """Builds the process group on its own thread, since waiting for a dead rank cannot be interrupted."""

        def connect() -> Collectives:
            if self._cores:  # the group's threads inherit this, and so keep off the other ranks' cores
                with suppress(OSError):
                    os.sched_setaffinity(0, self._cores)
            return Collectives(store, 0, self.size, self._device, self._followers.address, self._options)

        result, seconds = in_thread(connect), max(_CONNECT_SECONDS, self._options.rank_timeout)
        deadline = time.monotonic() + seconds
        while not wait([result], 0.05).done and time.monotonic() < deadline:
            self._monitor.check()
        try:
            return result.result(0)
        except Exception as error:
            cause = str(error).rstrip(". \n") or f"it took over {seconds:g} s"
            failure = EngineError(f"The target ranks cannot connect: {cause}.{remedy(self._device)}")
            raise self._monitor.fail(failure, _GRACE) from None

    def _run_collective(self, operation: Callable[[Collectives], None]) -> None:
        if self._collectives is None:
            raise EngineError("The target ranks must pass a barrier before their first step.")
        self._monitor.check()
        try:
            operation(self._collectives)
        except RuntimeError as error:
            lost = EngineError(f"A target rank did not take part in a step: {error}")
            raise self._monitor.fail(lost, _GRACE) from None

    def _abort(self) -> None:
        self._memory.stop()
        if self._collectives:
            self._collectives.abort()
