"""Ranks on one machine, as worker processes of rank 0."""

import os
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from torch._C._distributed_c10d import FileStore, Store

from ssd_runtime.errors import EngineError
from ssd_runtime.placement import Binding
from ssd_runtime.ranks.protocol import LOOPBACK, RankMessage, RankSpec
from ssd_runtime.spec import EngineSpec, Options
from ssd_runtime.workers.link import Link
from ssd_runtime.workers.process import WorkerProcess

_OPEN_FILES = Path("/proc/self/fd")


def open_file_store(name: str) -> Store:
    """Opens a FileStore, by descriptor where possible, so that its file can be unlinked at once.

    NCCL keeps reading its store, and a FileStore reopens its path even as it is destroyed, at a time that we
    do not choose. So the descriptor's number must never be given to another file: it stays open.
    """
    if not _OPEN_FILES.is_dir():
        return FileStore(name, -1)
    return FileStore(str(_OPEN_FILES / str(os.open(name, os.O_RDWR))), -1)


@dataclass(frozen=True)
class _LocalHandle:
    process: WorkerProcess

    @property
    def link(self) -> Link:
        return self.process.link

    @property
    def name(self) -> str:
        return f"{self.process.role} (pid {self.process.pid})"

    def death(self) -> str | None:
        for _ in range(20):  # its link closes a moment before it can be reaped
            if death := self.process.death():
                return death
            time.sleep(0.01)
        return None


class LocalFollowers:
    address = LOOPBACK

    def __init__(self, spec: EngineSpec, binding: Binding, options: Options) -> None:
        self.handles: list[_LocalHandle] = []
        self._file: Path | None = None
        environment = {"NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", "lo")}
        with ExitStack() as on_error:
            on_error.callback(self.close)
            for rank, device in enumerate(binding.ranks[1:], 1):
                cores = device.cores if device.pin else ()
                process = WorkerProcess("ssd_runtime.ranks.worker", f"target rank {rank}", cores, environment)
                self.handles.append(_LocalHandle(process))
            for rank, follower in enumerate(self.handles, 1):
                rank_spec = RankSpec(rank, spec, binding.ranks[rank], options)
                follower.process.send(RankMessage.START, rank_spec.encode(), timeout=options.load_timeout)
            on_error.pop_all()
        self.pids = tuple(follower.process.pid for follower in self.handles)

    def open_store(self) -> tuple[Store, str]:
        try:
            descriptor, name = tempfile.mkstemp(prefix="ssd-ranks-")
            os.close(descriptor)
            self._file = Path(name)
            return open_file_store(name), name
        except (OSError, RuntimeError) as error:
            raise EngineError(
                f"The target ranks need a temporary file to meet ({error}). Set TMPDIR to a writable folder."
            ) from None

    def store_is_open(self) -> None:
        if _OPEN_FILES.is_dir():
            self._remove_file()

    def close(self) -> None:
        for follower in self.handles:
            follower.process.kill()
        self._remove_file()

    def _remove_file(self) -> None:
        if self._file:
            self._file.unlink(missing_ok=True)
        self._file = None
