"""The most that a device can read and multiply: what kernels are measured against."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from ssd_kernels.backend import Backend
from ssd_kernels.cpu import CpuBackend
from ssd_kernels.numerics import WeightFormat
from ssd_kernels.operands import TORCH_TYPES
from ssd_kernels.profiling.timing import MIB, time_step, uncached_bytes

# Each is (streams, prefetch bytes).
_READ_PATTERNS = ((1, 0), (1, 2048), (2, 1024), (4, 0), (4, 512), (4, 1024), (8, 0), (8, 512))


def read_bandwidth(backend: Backend, seconds: float = 0.5, nbytes: int | None = None) -> float:
    """Measures the bytes per second that the back end's threads read, by the fastest of several ways."""
    mebibytes = max(1, (nbytes or 2 * uncached_bytes(backend)) // MIB)
    data = backend.zeros((mebibytes, MIB // 4), torch.float32).fill_(1)  # untouched pages are all one page
    steps: list[Callable[[], object]]
    if isinstance(backend, CpuBackend):
        steps = [backend.capture(partial(backend.read_only, data, *pattern)) for pattern in _READ_PATTERNS]
    else:
        steps = [partial(view.sum, -1) for view in (data, data.view(-1, 1024), data.view(-1))]
    return data.nbytes / _fastest(backend, steps, seconds)


def multiply_rate(backend: Backend, format: WeightFormat = "bf16", seconds: float = 0.2) -> float:
    """Measures operations per second on weights of this format. A multiply and an add count as two.

    The cpu back end runs its own multiply instruction on registers. The others run torch's matrix product
    at the type of their activations.
    """
    if isinstance(backend, CpuBackend):
        products = 1 << 30
        step = backend.capture(partial(backend.multiply_only, format, products))
        return 2 * products / _fastest(backend, [step], seconds)
    on_host = backend.device.type == "cpu"
    size, dtype = (512, torch.float32) if on_host else (8192, TORCH_TYPES[backend.numerics.activations])
    generator = torch.Generator(backend.device)
    square = torch.randn(size, size, dtype=dtype, device=backend.device, generator=generator)
    return 2 * size**3 / _fastest(backend, [partial(torch.mm, square, square)], seconds)


def _fastest(backend: Backend, steps: Sequence[Callable[[], object]], seconds: float) -> float:
    """Returns the least of the steps' median times. They take turns for at least three rounds."""
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append([time_step(backend, step) for step in steps])
    return float(min(statistics.median(times) for times in zip(*rounds, strict=True)))
