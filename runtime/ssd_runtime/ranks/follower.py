"""The side of every rank but 0: load a slice of the target, then repeat rank 0's steps."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor
from torch._C._distributed_c10d import Store

from ssd_runtime.checkpoint.locate import identify
from ssd_runtime.errors import EngineError, InputError
from ssd_runtime.ranks.collectives import Collectives
from ssd_runtime.ranks.protocol import Assignment, Kind
from ssd_runtime.steps.loading import memory_errors
from ssd_runtime.steps.target import TargetRunner
from ssd_runtime.workers.link import Link, LinkError, Message

log = logging.getLogger(__name__)


class _CutOff(EngineError):
    """A collective failed."""


class Follower:
    pids = ()
    _collectives: Collectives

    def __init__(
        self, link: Link, assignment: Assignment, open_store: Callable[[str], Store], address: str
    ) -> None:
        """`address` is where this rank listens for the others."""
        self.rank, self.size = assignment.rank, assignment.spec.placement.ranks
        self._link, self._assignment, self._open_store, self._address = link, assignment, open_store, address
        self._connected = False
        self._sending, self._closed = threading.Lock(), threading.Event()

    def serve(self) -> None:
        """Returns when rank 0 closes or is lost. Any error goes to rank 0, which reports it."""
        threading.Thread(target=self._beat, name="ssd-heartbeat", daemon=True).start()
        # The report comes before the clean-up, so that the cause arrives ahead of its consequences.
        with ExitStack() as resources, self._reporting(), memory_errors("rank"):
            resources.callback(self.close)
            spec, fingerprint = self._assignment.spec, self._assignment.fingerprint
            if fingerprint is not None and identify(spec.target).fingerprint != fingerprint:
                raise InputError(f"Its copy of the model {spec.target.name} is not rank 0's. Copy it again.")
            runner = TargetRunner(spec, self._assignment.device, self._assignment.options, self)
            resources.callback(runner.backend.close)
            resources.callback(self._collectives.abort)  # or closing could wait for a step that cannot end
            runner.follow(self)

    def all_gather(self, parts: Tensor, part: Tensor) -> None:
        with _collective():
            self._collectives.all_gather(parts, part)

    def all_reduce(self, part: Tensor) -> None:
        with _collective():
            self._collectives.all_reduce(part)

    def send(self, kind: int, *parts: bytes) -> None:
        raise EngineError("Only rank 0 leads.")

    def receive(self) -> tuple[int, list[bytes]] | None:
        message = self._link.receive()
        return None if message.kind == Kind.CLOSE else (message.kind, message.parts)

    def barrier(self) -> None:
        go = self._meet()
        if not self._connected:
            store, assignment = self._open_store(go.parts[0].decode()), self._assignment
            self._meet()
            device = torch.device(assignment.device.name)
            self._collectives = Collectives(
                store, self.rank, self.size, device, self._address, assignment.options
            )
            self._connected = True
            self._meet()

    def await_step(self) -> None:
        """Only rank 0 reads a step's result."""

    def check(self) -> None:
        """Only rank 0 watches."""

    def close(self) -> None:
        self._closed.set()
        if self._connected:
            self._collectives.close()

    def _meet(self) -> Message:
        self._tell(Kind.ARRIVED)
        message = self._link.receive()
        if message.kind != Kind.GO:
            raise LinkError("closed")
        return message

    def _tell(self, kind: Kind, value: object = None) -> None:
        with self._sending:
            self._link.send_json(kind, value)

    def _beat(self) -> None:
        interval = min(1.0, self._assignment.options.rank_timeout / 10)
        with suppress(LinkError):
            while not self._closed.wait(interval):
                self._tell(Kind.ALIVE)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        with suppress(LinkError):
            try:
                yield
            except LinkError:
                raise
            except _CutOff as error:
                self._tell(Kind.CUT_OFF, str(error))
            except (InputError, EngineError) as error:
                self._tell(Kind.RAISED, [type(error).__name__, str(error)])
            except Exception as error:
                log.exception("Target rank %d failed.", self.rank)
                self._tell(Kind.RAISED, [EngineError.__name__, f"{type(error).__name__}: {error}"])


@contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise _CutOff(str(error)) from None
