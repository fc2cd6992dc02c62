"""What the target's runner needs from its tensor-parallel processes. `ssd_runtime.ranks` implements it."""

from typing import Protocol

from ssd_runtime.models.forward import TensorParallel


class RankGroup(TensorParallel, Protocol):
    """The target's ranks, as processes. A method raises EngineError if a rank is dead or stalled."""

    @property
    def pids(self) -> tuple[int, ...]:
        """The worker processes that this rank started."""

    def send(self, kind: int, *parts: bytes) -> None:
        """Sends a message from rank 0 to all the others."""

    def barrier(self) -> None:
        """Waits, up to the load timeout, until every rank has loaded. Raises what a worker raised."""

    def await_step(self) -> None:
        """Waits, up to the rank timeout, for queued work. Rank 0 calls it before it reads the device."""

    def check(self) -> None:
        """Raises if a rank has died. Rank 0 calls it while idle."""

    def close(self) -> None: ...
