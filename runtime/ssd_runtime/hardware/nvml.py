"""NVML sessions, queries that a device may refuse, and readings of GPUs that are being timed."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pynvml

from ssd_runtime.hardware.machine import Gpu


@contextmanager
def session() -> Iterator[str | None]:
    """Yields None if NVML is up, or else why it is not. NVML counts sessions, so they may nest."""
    problem: str | None = None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        problem = f"The NVIDIA driver does not answer: {error}."
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            problem = "No NVIDIA driver is installed."
    try:
        yield problem
    finally:
        if problem is None:
            ask(pynvml.nvmlShutdown)


def ask(query: Callable[..., Any], *arguments: object) -> Any:
    """Runs an NVML query. Returns None if it is refused, or if an argument such as a handle is None."""
    if any(argument is None for argument in arguments):
        return None
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def handle_of(uuid: str) -> Any:
    """Returns a GPU's NVML handle. A MIG instance's handle refuses queries about the whole board."""
    return ask(pynvml.nvmlDeviceGetHandleByUUID, uuid)


def process_ids(handle: object) -> tuple[int, ...] | None:
    running = ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    return None if running is None else tuple(sorted({process.pid for process in running}))


def energy_joules(gpus: Sequence[Gpu]) -> float | None:
    """Reads the energy counter of these GPUs, to subtract from a later one. None if any GPU lacks it."""
    with session() as problem:
        if problem is not None or not gpus:
            return None
        millijoules = [ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle_of(gpu.uuid)) for gpu in gpus]
    return None if None in millijoules else sum(millijoules) / 1000


def other_processes(gpus: Sequence[Gpu], own_pids: Collection[int]) -> dict[int, tuple[int, ...]]:
    """Returns, by GPU index, the processes there that are not ours, for each GPU that has any.

    In a container NVML gives the host's process ids, which match none of ours. A lone process on a GPU
    that we are using is then our own.
    """
    with session() as problem:
        running = {} if problem else {gpu.index: process_ids(handle_of(gpu.uuid)) or () for gpu in gpus}
    found = {}
    for index, pids in running.items():
        others = tuple(pid for pid in pids if pid not in own_pids)
        if others and not (own_pids and len(pids) == 1):
            found[index] = others
    return found
