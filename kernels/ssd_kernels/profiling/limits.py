"""The most that a device can read and multiply: what kernels are measured against."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.cpu import CpuBackend
from ssd_kernels.numerics import WeightFormat
from ssd_kernels.operands import TORCH_TYPES
from ssd_kernels.profiling.shape_bench import ShapeBench
from ssd_kernels.profiling.timing import MIB, time_step, uncached_bytes

# Each is (streams, prefetch bytes).
_READ_PATTERNS = ((1, 0), (1, 2048), (2, 1024), (4, 0), (4, 512), (4, 1024), (8, 0), (8, 512))
_ROUNDS = 2

Probe = tuple[Callable[[], object], int]
"""A step, and the bytes that it reads or the operations that it does."""


class Roofline:
    """The least time that an op can take, at the best rates that the device has shown.

    Each call measures the rates again, so that one slow reading cannot make an op seem to be at its limit.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._probes: dict[str, list[Probe]] = {}
        self._rates: dict[str, float] = {}

    def seconds(self, bench: ShapeBench, rows: int) -> float:
        reading = bench.bytes_read(rows) / self._rate("read", self._short_reads)
        rate = self._rate(bench.format, lambda: [_multiply_probe(self._backend, bench.format, 1 << 27)])
        return max(reading, rows * bench.row_operations / rate)

    def _rate(self, name: str, probes: Callable[[], list[Probe]]) -> float:
        if name not in self._probes:
            self._probes[name] = probes()
        rates = [work / time_step(self._backend, step) for step, work in _ROUNDS * self._probes[name]]
        self._rates[name] = max(self._rates.get(name, 0.0), *rates)
        return self._rates[name]

    def _short_reads(self) -> list[Probe]:
        """Returns reads as short as a bench's samples: on a CPU, each pattern reads only its own part."""
        data = _written(self._backend, uncached_bytes(self._backend))
        parts = data.chunk(len(_READ_PATTERNS)) if data.is_cpu else [data]
        return _read_probes(self._backend, parts)


def read_bandwidth(backend: Backend, seconds: float = 0.5, nbytes: int | None = None) -> float:
    """Measures the bytes per second that the back end's threads read, by the fastest of several ways."""
    data = _written(backend, nbytes or 2 * uncached_bytes(backend))
    return _best_rate(backend, _read_probes(backend, [data]), seconds)


def multiply_rate(backend: Backend, format: WeightFormat = "bf16", seconds: float = 0.2) -> float:
    """Measures operations per second on weights of this format. A multiply and an add count as two.

    The cpu back end runs its own multiply instruction on registers. The others run torch's matrix product
    at the type of their activations.
    """
    return _best_rate(backend, [_multiply_probe(backend, format, 1 << 30)], seconds)


def _written(backend: Backend, nbytes: int) -> Tensor:
    size = max(1, nbytes // MIB), MIB // 4
    return backend.zeros(size, torch.float32).fill_(1)  # untouched pages are all one page


def _read_probes(backend: Backend, parts: Sequence[Tensor]) -> list[Probe]:
    """Returns each way of reading. They take the parts in turn."""
    if isinstance(backend, CpuBackend):
        reads = zip(cycle(parts), _READ_PATTERNS)
        return [(backend.capture(partial(backend.read_only, part, *way)), part.nbytes) for part, way in reads]
    views = [part.view(-1, width) for part, width in zip(cycle(parts), (MIB // 4, 1024))]
    return [(partial(view.sum, -1), view.nbytes) for view in (*views, parts[-1].view(-1))]


def _multiply_probe(backend: Backend, format: WeightFormat, cpu_products: int) -> Probe:
    if isinstance(backend, CpuBackend):
        return backend.capture(partial(backend.multiply_only, format, cpu_products)), 2 * cpu_products
    on_host = backend.device.type == "cpu"
    size, dtype = (512, torch.float32) if on_host else (8192, TORCH_TYPES[backend.numerics.activations])
    generator = torch.Generator(backend.device)
    square = torch.randn(size, size, dtype=dtype, device=backend.device, generator=generator)
    return partial(torch.mm, square, square), 2 * size**3


def _best_rate(backend: Backend, probes: Sequence[Probe], seconds: float) -> float:
    """Returns the highest of the probes' median rates. They take turns for at least three rounds."""
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append([work / time_step(backend, step) for step, work in probes])
    return float(max(statistics.median(rates) for rates in zip(*rounds, strict=True)))
