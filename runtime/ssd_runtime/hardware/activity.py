"""What happens on GPUs while they are being timed."""

from collections.abc import Collection, Sequence

import pynvml

from ssd_runtime.hardware.machine import Gpu
from ssd_runtime.hardware.nvml import ask, handle_of, process_ids, session


def energy_joules(gpus: Sequence[Gpu]) -> float | None:
    """Reads the energy counter of these GPUs, to subtract from a later one. None if any GPU lacks it."""
    with session() as problem:
        if problem is not None or not gpus:
            return None
        millijoules = [ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle_of(gpu)) for gpu in gpus]
    return None if None in millijoules else sum(millijoules) / 1000


def other_processes(gpus: Sequence[Gpu], own_pids: Collection[int]) -> dict[int, tuple[int, ...]]:
    """GPU index -> the processes there that are not ours, for each GPU that has any.

    In a container NVML gives the host's process ids, which match none of ours. A lone process on a GPU
    that we are using is then our own.
    """
    with session() as problem:
        running = {} if problem else {gpu.index: process_ids(handle_of(gpu)) or () for gpu in gpus}
    found = {}
    for index, pids in running.items():
        others = tuple(pid for pid in pids if pid not in own_pids)
        if others and not (own_pids and len(pids) == 1):
            found[index] = others
    return found
