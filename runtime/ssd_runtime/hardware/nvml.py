"""NVML sessions, and queries that a device may refuse."""

from collections.abc import Callable, Iterator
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


def handle_of(gpu: Gpu) -> Any:
    """Returns the GPU's NVML handle. A MIG instance's handle refuses queries about the whole board."""
    return ask(pynvml.nvmlDeviceGetHandleByUUID, gpu.uuid)


def process_ids(handle: object) -> tuple[int, ...] | None:
    running = ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    return None if running is None else tuple(sorted({process.pid for process in running}))
