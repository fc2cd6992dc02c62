"""The side of every rank but 0: load a slice of the target, then repeat rank 0's steps."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Store

from ssd_kernels.backend import Backend
from ssd_kernels.peers import PeerBuffers
from ssd_runtime.checkpoint.locate import identify
from ssd_runtime.errors import EngineError, InputError
from ssd_runtime.ranks.collective_check import CHECK_SECONDS, check_collectives
from ssd_runtime.ranks.collectives import Collectives
from ssd_runtime.ranks.peer_memory import PeerMemory
from ssd_runtime.ranks.protocol import UNMAP_SECONDS, CollectiveFailed, RankMessage, RankSpec, arrives
from ssd_runtime.steps.loading import memory_errors
from ssd_runtime.steps.target import TargetRunner
from ssd_runtime.workers.link import Link, LinkError
from ssd_runtime.workers.process import full_disk_arguments

log = logging.getLogger(__name__)


class Follower:
    pids = ()
    _collectives: Collectives

    def __init__(self, link: Link, rank_spec: RankSpec, open_store: Callable[[str], Store]) -> None:
        self.rank, self.size = rank_spec.rank, rank_spec.spec.placement.ranks
        self._link, self._rank_spec, self._open_store = link, rank_spec, open_store
        self._connected = False
        self._memory = PeerMemory(self, rank_spec.one_machine and rank_spec.options.fast_paths)
        self._sending, self._closed = threading.Lock(), threading.Event()

    def serve(self) -> None:
        """Loads the rank and runs its steps until rank 0 closes or is lost. Errors are sent to rank 0."""
        threading.Thread(target=self._send_heartbeats, name="ssd-heartbeat", daemon=True).start()
        # The report comes before the clean-up, so that the cause arrives ahead of its consequences.
        with ExitStack() as resources, self._reporting_errors(), memory_errors("rank"):
            resources.callback(self.close)
            spec, fingerprint = self._rank_spec.spec, self._rank_spec.fingerprint
            if fingerprint is not None and identify(spec.target).fingerprint != fingerprint:
                raise InputError(f"Its copy of the model {spec.target.name} is not rank 0's. Copy it again.")
            runner = TargetRunner(spec, self._rank_spec.device, self._rank_spec.options, self)
            resources.callback(runner.backend.close)
            resources.callback(self._abort)  # or closing could wait for a step that cannot end
            while (message := self._link.receive()).kind != RankMessage.CLOSE:
                runner.follow(message.kind, message.parts)

    def connect(self, backend: Backend, hidden: int) -> PeerBuffers | None:
        self.barrier()
        check_collectives(self, backend, max(CHECK_SECONDS, self._rank_spec.options.rank_timeout))
        return self._memory.open(backend, hidden)

    def all_gather(self, parts: Tensor, part: Tensor) -> None:
        with _collective():
            self._collectives.all_gather(parts, part)

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        with _collective():
            self._collectives.all_to_all(received, sent)

    def all_reduce(self, part: Tensor) -> None:
        with _collective():
            self._collectives.all_reduce(part)

    def send(self, kind: int, *parts: bytes) -> None:
        raise EngineError("Only rank 0 leads.")

    def barrier(self) -> None:
        if not self._connected:
            self.exchange(None)
            store = self._open_store(self.exchange(None)[0])
            self.exchange(None)
            device, options = torch.device(self._rank_spec.device.name), self._rank_spec.options
            address = self._rank_spec.address
            self._collectives = Collectives(store, self.rank, self.size, device, address, options)
            self._connected = True
        self.exchange(None)

    def exchange(self, value: Any) -> list[Any]:
        self._notify(RankMessage.ARRIVED, value)
        message = self._link.receive()
        if message.kind != RankMessage.RELEASE:
            raise LinkError("closed")
        return list(message.json())

    def await_step(self) -> None:
        """Does nothing: only rank 0 reads a step's result."""

    def fail(self, message: str) -> None:
        with suppress(LinkError):
            self._notify(RankMessage.RAISED, [EngineError.__name__, message])
        self._abort()

    def check(self) -> None:
        """Does nothing: only rank 0 monitors the other ranks."""

    def close(self) -> None:
        self._closed.set()
        self._abort()
        if self._memory.held:
            self._memory.unmap()
            with suppress(LinkError):
                self._notify(RankMessage.UNMAPPED)
            if arrives(self._link, RankMessage.RELEASE, time.monotonic() + UNMAP_SECONDS):
                self._memory.free()  # or else it stays until the process ends, since another rank may map it
        if self._connected:
            self._collectives.close()

    def _abort(self) -> None:
        self._memory.stop()
        if self._connected:
            self._collectives.abort()

    def _notify(self, kind: RankMessage, value: object = None) -> None:
        with self._sending:
            self._link.send_json(kind, value)

    def _send_heartbeats(self) -> None:
        interval = min(1.0, self._rank_spec.options.rank_timeout / 10)
        try:
            while not self._closed.wait(interval):
                self._notify(RankMessage.HEARTBEAT)
        except LinkError:
            self._abort()  # rank 0 is gone, and the serving thread may be waiting for it on the device

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        with suppress(LinkError):
            try:
                yield
            except LinkError:
                raise
            except CollectiveFailed as error:
                self._notify(RankMessage.COLLECTIVE_FAILED, str(error))
            except (InputError, EngineError) as error:
                self._notify(RankMessage.RAISED, [type(error).__name__, str(error)])
            except Exception as error:
                if arguments := full_disk_arguments(error):
                    self._notify(RankMessage.FULL_DISK, arguments)
                    return
                log.exception("Target rank %d failed.", self.rank)
                self._notify(RankMessage.RAISED, [EngineError.__name__, f"{type(error).__name__}: {error}"])


@contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CollectiveFailed(str(error)) from None
