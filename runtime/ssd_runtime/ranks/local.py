"""Ranks on one machine, as worker processes of rank 0."""

import os
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from torch._C._distributed_c10d import FileStore, Store

from ssd_runtime.errors import EngineError
from ssd_runtime.placement import Binding
from ssd_runtime.ranks.protocol import LOOPBACK, FollowerHandle, RankMessage, RankSpec
from ssd_runtime.spec import EngineSpec, Options
from ssd_runtime.workers.messages import encode_json
from ssd_runtime.workers.process import WorkerProcess

_WORKER = "ssd_runtime.ranks.worker"
_OPEN_FILES = Path("/proc/self/fd")
_REAP_SECONDS = 0.2  # a worker's link closes a moment before it can be reaped


def open_file_store(name: str) -> Store:
    """Opens a FileStore, by descriptor where possible, so that its file can be unlinked at once.

    NCCL keeps reading its store, and a FileStore reopens its path even as it is destroyed, at a time that we
    do not choose. So the descriptor's number must never be given to another file: it stays open.
    """
    if not _OPEN_FILES.is_dir():
        return FileStore(name, -1)
    return FileStore(str(_OPEN_FILES / str(os.open(name, os.O_RDWR))), -1)


class LocalFollowers:
    address, one_machine = LOOPBACK, True

    def __init__(self, spec: EngineSpec, binding: Binding, options: Options) -> None:
        self._processes: list[WorkerProcess] = []
        self._file: Path | None = None
        environment = {"NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", "lo")}
        with ExitStack() as on_error:
            on_error.callback(self.close)
            for rank, device in enumerate(binding.ranks[1:], 1):
                role = f"target rank {rank}"
                self._processes.append(WorkerProcess(_WORKER, role, device.pinned_cores, environment))
            for rank, process in enumerate(self._processes, 1):
                rank_spec = RankSpec(rank, spec, binding.ranks[rank], options)
                process.send(RankMessage.START, encode_json(rank_spec), timeout=options.load_timeout)
            on_error.pop_all()
        self.handles = [
            FollowerHandle(each.link, f"{each.role} (pid {each.pid})", partial(each.death, _REAP_SECONDS))
            for each in self._processes
        ]
        self.pids = tuple(process.pid for process in self._processes)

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
        for process in self._processes:
            process.kill()
        self._remove_file()

    def _remove_file(self) -> None:
        if self._file:
            self._file.unlink(missing_ok=True)
        self._file = None
