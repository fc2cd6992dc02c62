"""The control messages between rank 0 and the other ranks, and rank 0's view of those ranks."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from torch._C._distributed_c10d import Store

from ssd_runtime.errors import EngineError
from ssd_runtime.placement import Device
from ssd_runtime.spec import EngineSpec, Options
from ssd_runtime.workers.link import Link, LinkError

LOOPBACK = "127.0.0.1"
UNMAP_SECONDS = 5.0
"""How long closing ranks wait for each other to let go of their memory."""


class CollectiveFailed(EngineError):
    """A collective failed on this rank, as a consequence of another rank's failure."""


class RankMessage(IntEnum):
    """The kinds of control message. Lower numbers are the target runner's steps."""

    START = 240  # rank 0 sends a RankSpec
    RELEASE = 241  # every rank has reached the barrier; it carries their values
    CLOSE = 242
    HEARTBEAT = 243  # from here on, what the other ranks send
    ARRIVED = 244  # the rank's value
    RAISED = 245  # the error's class and message
    COLLECTIVE_FAILED = 246  # a collective failed, which is another rank's fault
    FULL_DISK = 247  # the arguments of an OSError
    UNMAPPED = 248  # a closing rank has let go of the others' memory; a RELEASE lets it free its own


def arrives(link: Link, kind: RankMessage, deadline: float) -> bool:
    """Skips other messages, and tells whether one of this kind comes before the monotonic `deadline`."""
    with suppress(LinkError):
        while (left := deadline - time.monotonic()) > 0:
            if link.receive(left).kind == kind:
                return True
    return False


@dataclass(frozen=True)
class RankSpec:
    rank: int
    spec: EngineSpec
    device: Device
    options: Options
    address: str = LOOPBACK
    """Where the rank listens for the others. Rank 0 sends its own, which a rank on another node replaces."""
    fingerprint: str | None = None
    """Of rank 0's copy of the target, when the rank may be reading another copy."""
    one_machine: bool = True


@dataclass(frozen=True)
class FollowerHandle:
    """Rank 0's view of another rank."""

    link: Link
    name: str
    death: Callable[[], str | None]
    """Returns how the rank's process ended, if that is known."""


class Followers(Protocol):
    """The other ranks, each of which has been sent its RankSpec."""

    handles: list[FollowerHandle]
    pids: tuple[int, ...]
    address: str
    one_machine: bool

    def open_store(self) -> tuple[Store, str]:
        """Returns the store where ranks exchange addresses, and the name that the others open it by."""

    def store_is_open(self) -> None:
        """Removes what the ranks needed only to find the store, once all of them have opened it."""

    def close(self) -> None: ...
