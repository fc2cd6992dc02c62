"""Stand-in GPUs that every worker really opens, and an NVML that lists those workers until they end.

A worker that asks for "cuda:N" gets the cpu back end, and leaves a file named N-PID-THREAD.
"""

import os
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil

from ssd_kernels import registry

HOST_OFFSET = 10**7  # above any real pid


def contexts(folder, index):
    """Returns the first thread with which each living process opened this GPU, by pid."""
    names = (map(int, path.name.split("-")[1:]) for path in Path(folder).glob(f"{index}-*"))
    return {pid: thread for pid, thread in names if _is_alive(pid)}


def _is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def record_in_this_process(folder, exclusive):
    open_backend = registry.open_backend

    def open_recorded(numerics, device="cpu", **options):
        index = device.removeprefix("cuda:")
        if device != "cpu" and os.getpid() not in contexts(folder, index):
            if exclusive and contexts(folder, index):
                raise RuntimeError(f"{device} is busy or unavailable")
            Path(folder, f"{index}-{os.getpid()}-{threading.get_native_id()}").touch()
        return open_backend(numerics, "cpu", **options)

    registry.open_backend = open_recorded


def record_in_workers(monkeypatch, folder, exclusive=False):
    """Workers get our import path, and Python imports `sitecustomize` from there as it starts."""
    call = f"record_in_this_process({str(folder)!r}, {exclusive})"
    (folder / "sitecustomize.py").write_text(f"from {__name__} import record_in_this_process\n{call}\n")
    monkeypatch.syspath_prepend(folder)


def list_contexts(fake, folder, naming):
    """Makes the NVML stand-in list them too, under the ids that `naming(pid, thread)` gives."""

    def running(gpu):
        opened = contexts(folder, fake.gpus.index(gpu)).items()
        return [SimpleNamespace(pid=each) for each in (*gpu.processes, *(naming(*pair) for pair in opened))]

    fake.nvmlDeviceGetComputeRunningProcesses = running


NAMINGS = {
    "pids": lambda pid, thread: pid,
    "thread ids": lambda pid, thread: thread,
    "host pids": lambda pid, thread: pid + HOST_OFFSET,
}
