"""NVML sessions, queries that a device may refuse, and readings of GPUs that are being timed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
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


def other_processes(ours: Mapping[Gpu, int], owners: Mapping[int, int]) -> dict[int, tuple[int, ...]]:
    """Returns the unknown ids on each GPU that has another's process, by GPU index.

    `ours` counts our processes on each GPU. `owners` gives the pid for each of our pids and thread ids.
    In a container, NVML names a process by the thread that opened the driver, or by its pid on the host.
    So each process of ours that is not found under a known id accounts for one unknown id.
    """
    with session() as problem:
        running = {} if problem else {gpu: process_ids(handle_of(gpu.uuid)) or () for gpu in ours}
    found = {}
    for gpu, ids in running.items():
        unknown = tuple(each for each in ids if each not in owners)
        known = {owners[each] for each in ids if each in owners}
        if len(unknown) > max(0, ours[gpu] - len(known)):
            found[gpu.index] = unknown
    return found
