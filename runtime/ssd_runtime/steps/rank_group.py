"""What the target's runner needs from its tensor-parallel processes. `ssd_runtime.ranks` implements it."""

from typing import Any, Protocol

from ssd_kernels.backend import Backend
from ssd_kernels.peers import PeerBuffers
from ssd_runtime.models.reduction import TensorParallel


class RankGroup(TensorParallel, Protocol):
    """The target's ranks, as processes. A method raises EngineError if a rank is dead or stalled."""

    @property
    def pids(self) -> tuple[int, ...]:
        """The worker processes that this rank started."""

    def connect(self, backend: Backend, hidden: int) -> PeerBuffers | None:
        """Joins the ranks and checks their collectives. Every rank calls it before it loads.

        Returns memory for one-shot reductions of rows of `hidden` values, if every rank can use it.
        """

    def send(self, kind: int, *parts: bytes) -> None:
        """Sends a message from rank 0 to all the others."""

    def barrier(self) -> None:
        """Waits, up to the load timeout, until every rank gets here. Raises what a worker raised."""

    def exchange(self, value: Any) -> list[Any]:
        """Waits as `barrier` does, and returns each rank's value. They travel as JSON, and use no device."""

    def await_step(self) -> None:
        """Waits, up to the rank timeout, for queued work. Rank 0 calls it before it reads the device."""

    def fail(self, message: str) -> None:
        """Fails the group from any thread. Work that waits for another rank ends, with wrong values."""

    def check(self) -> None:
        """Raises if a rank has died. Rank 0 calls it while idle."""

    def close(self) -> None: ...
