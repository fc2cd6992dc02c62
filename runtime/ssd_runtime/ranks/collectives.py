"""A process group of the engine's own: gloo between CPUs, NCCL between GPUs.

The back ends are built directly, because `new_group` needs the default group, which is the caller's.
"""

import threading
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from ssd_runtime.spec import Options

_ABORT_SECONDS = 10
_LEAST_CONNECT_SECONDS = 30


class Collectives:
    """The collective ops of one rank. Build it on a thread that the engine owns.

    A failed op raises RuntimeError under gloo. Under NCCL it hangs on the device until `abort`.
    """

    def __init__(
        self, store: c10d.Store, rank: int, size: int, device: torch.device, address: str, options: Options
    ) -> None:
        self._on_gpu = device.type == "cuda"
        self._aborting = threading.Thread(target=self._abort, name="ssd-abort", daemon=True)
        self._abort_once = threading.Lock()
        self._gather_options, self._reduce_options = c10d.AllgatherOptions(), c10d.AllreduceOptions()
        self._exchange_options = c10d.AllToAllOptions()
        for each in (self._gather_options, self._reduce_options, self._exchange_options):
            each.asyncOp = False  # on the caller's stream
        self._group: Any
        long_timeout = timedelta(seconds=options.load_timeout + options.rank_timeout)
        if self._on_gpu:
            torch.cuda.set_device(device)
            # Its timeout ends the whole process and cannot see into a graph, so ours must expire first.
            settings = c10d.ProcessGroupNCCL.Options()
            settings._timeout = long_timeout
            self._group = c10d.ProcessGroupNCCL(store, rank, size, settings)
        else:
            self._group = _gloo(store, rank, size, address, max(options.rank_timeout, _LEAST_CONNECT_SECONDS))
        probe = torch.zeros(1, dtype=torch.float32, device=device)
        self.all_reduce(probe)  # NCCL connects on first use
        probe.item()
        if not self._on_gpu:  # rank 0 alone decides that a step has waited too long
            step_timeout = timedelta(seconds=options.rank_timeout) if rank == 0 else long_timeout
            self._group._set_default_timeout(step_timeout)

    def all_gather(self, parts: Tensor, part: Tensor) -> None:
        _finish(self._group._allgather_base(parts.view(-1), part.view(-1), self._gather_options))

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        _finish(self._group.alltoall_base(received.view(-1), sent.view(-1), [], [], self._exchange_options))

    def all_reduce(self, part: Tensor) -> None:
        _finish(self._group.allreduce([part], self._reduce_options))

    def abort(self) -> None:
        """Frees the device from collectives that wait for a lost rank. Any thread may call this."""
        if self._on_gpu and self._abort_once.acquire(blocking=False):
            self._aborting.start()

    def close(self) -> None:
        self.abort()  # an orderly shutdown would wait for the other ranks
        if self._aborting.is_alive():
            self._aborting.join(_ABORT_SECONDS)
        self._group = None

    def _abort(self) -> None:
        """Stops NCCL's kernels at once, but returns only when every graph that holds one is gone."""
        self._group.abort()


def _gloo(store: c10d.Store, rank: int, size: int, address: str, timeout: float) -> Any:
    gloo: Any = c10d.ProcessGroupGloo
    settings = gloo._Options()
    settings._devices = [gloo.create_device(hostname=address, lazy_init=False)]  # not the host name's address
    settings._threads = 1
    settings._timeout = timedelta(seconds=timeout)
    return gloo(store, rank, size, settings)


def _finish(work: Any) -> None:
    if work is not None:  # NCCL gives none for an op on the caller's stream
        work.wait()
