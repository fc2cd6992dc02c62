"""What rank 0 and the other ranks say to each other, beside the steps themselves."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from torch._C._distributed_c10d import Store

from ssd_runtime.placement import Device
from ssd_runtime.spec import EngineSpec, Options
from ssd_runtime.workers.link import Link
from ssd_runtime.workers.messages import to_json

LOOPBACK = "127.0.0.1"


class Kind(IntEnum):
    """Lower numbers are the target runner's."""

    START = 240  # rank 0 sends an Assignment
    GO = 241  # every rank has arrived; it carries the store's name
    CLOSE = 242
    ALIVE = 243  # from here on, what the other ranks send
    ARRIVED = 244
    RAISED = 245  # the error's class and message
    CUT_OFF = 246  # a collective failed, which is another rank's fault


@dataclass(frozen=True)
class Assignment:
    rank: int
    spec: EngineSpec
    device: Device
    options: Options
    address: str = LOOPBACK
    """Where other nodes reach rank 0's."""
    fingerprint: str | None = None
    """Of rank 0's copy of the target, when the rank may be reading another copy."""

    def encode(self) -> bytes:
        return json.dumps(to_json(self)).encode()


class Member(Protocol):
    """Rank 0's view of another rank."""

    @property
    def link(self) -> Link: ...

    @property
    def name(self) -> str: ...

    def death(self) -> str | None:
        """How it ended, if that is known."""


class Crew(Protocol):
    """The other ranks, each of which has been sent its Assignment."""

    @property
    def members(self) -> Sequence[Member]: ...

    @property
    def pids(self) -> tuple[int, ...]: ...

    @property
    def address(self) -> str: ...

    def open_store(self) -> tuple[Store, str]:
        """Where the ranks exchange their addresses, and the name that the others open it by."""

    def store_is_open(self) -> None:
        """Every rank has opened it."""

    def close(self) -> None: ...
