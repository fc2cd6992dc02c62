"""Times a step, and says how much memory a step must read to miss every cache."""

import time
from collections.abc import Callable
from pathlib import Path

from ssd_kernels.backend import Backend
from ssd_kernels.system import read_system_file

MIB = 1 << 20


def time_step(backend: Backend, step: Callable[[], object]) -> float:
    backend.synchronize()
    start = time.perf_counter()
    step()
    backend.synchronize()
    return time.perf_counter() - start


def uncached_bytes(backend: Backend) -> int:
    if backend.device.type != "cpu":
        return 1024 * MIB  # also long enough to hide the cost of a launch
    kibibytes = read_system_file(Path("/sys/devices/system/cpu/cpu0/cache/index3/size")).removesuffix("K")
    last_level = 1024 * int(kibibytes) if kibibytes.isdigit() else 0
    return min(max(256 * MIB, 4 * last_level), 2048 * MIB)
