"""Checks and times one shape's op, at any row count and tile, on operands that are not in cache."""

import math
import statistics
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.numerics import WeightFormat
from ssd_kernels.profiling.checks import WRONG, Check, relative_error, tolerance_for
from ssd_kernels.profiling.inputs import CaseInputs
from ssd_kernels.profiling.timing import MIB, time_step, uncached_bytes
from ssd_kernels.reference import ReferenceBackend
from ssd_kernels.tiles import Shape, Tile

_MOST_COPIES = 768
_CPU_SAMPLE_BYTES = 32 * MIB  # about a millisecond at few rows
_GPU_CHECKS = 4  # a wait that the compiler left out spoils only some runs


@dataclass(frozen=True)
class Call:
    run: Callable[[int, Tile], None]  # on which copy of the weights or KV
    out: Tensor
    expected: Callable[[], Tensor]


def plain_tile(backend: Backend, shape: Shape, rows: int, tile: Tile) -> Tile:
    """Returns the tile whose bits `tile` must give: the default, with `tile`'s order parameters.

    If there are such parameters, the default is that for one row, so that prefill is compared with decoding.
    Without determinism, `tile` itself is returned.
    """
    if not backend.numerics.deterministic:
        return tile
    order = {name: tile[name] for name in backend.order_parameters(shape)}
    return {**backend.default_tile(shape, 1 if order else rows), **order}


class ShapeBench(ABC):
    """Holds copies of a shape's weights or KV and reads them in turn, as a model reads its layers."""

    format: WeightFormat
    """The format of the values that the op multiplies."""
    row_operations: int
    """The operations for each row. A multiply and an add count as two."""

    def __init__(self, backend: Backend, shape: Shape, nbytes: int, cold_bytes: int | None) -> None:
        self.backend, self.shape = backend, shape
        self.nbytes = nbytes
        """The weights or KV that a call with one row reads."""
        self._copies = min(_MOST_COPIES, math.ceil((cold_bytes or uncached_bytes(backend)) / nbytes))
        self._inputs = CaseInputs(backend, backend.buffer_type, seed=0)
        self._reference = ReferenceBackend(backend.numerics)
        self._calls: dict[int, Call] = {}
        self._expected: dict[int, Tensor] = {}
        self._bits: dict[tuple[int, ...], int] = {}
        self._next_copy = 0

    def bytes_read(self, rows: int) -> int:
        return self.nbytes

    def check(self, rows: int, tile: Tile | None = None) -> Check:
        """Returns the op's error against the reference. No tile means the default.

        Under deterministic numerics, a result must also have the bits of its `plain_tile`.
        """
        backend, call = self.backend, self._call(rows)
        tile, tolerance = tile or backend.default_tile(self.shape, rows), tolerance_for(backend, self.shape)
        if rows not in self._expected:
            self._expected[rows] = call.expected().to(backend.device)
        key = rows, *(tile[name] for name in backend.order_parameters(self.shape))
        plain = plain_tile(backend, self.shape, rows, tile)
        if key not in self._bits and tile != plain and not backend.tile_problem(self.shape, rows, plain):
            self.check(rows, plain)
        for _ in range(1 if call.out.is_cpu else _GPU_CHECKS):
            call.out.fill_(torch.nan)
            call.run(self._next_copy, tile)
            self._next_copy = (self._next_copy + 1) % self._copies
            if (error := relative_error(call.out, self._expected[rows])) > tolerance:
                break
            if backend.numerics.deterministic:
                bits = zlib.crc32(call.out.cpu().view(torch.uint8).numpy().data)
                if self._bits.setdefault(key, bits) != bits:
                    return Check(self.shape.key, WRONG, tolerance)
        return Check(self.shape.key, error, tolerance)

    def timer(self, rows: int, tile: Tile | None = None) -> Callable[[], float]:
        """Returns a function that takes one short sample of the op's seconds. Timers may take turns."""
        run, tile = self._call(rows).run, tile or self.backend.default_tile(self.shape, rows)

        def run_copies(first: int, count: int) -> None:
            for copy in range(first, first + count):
                run(copy % self._copies, tile)

        def sample_some() -> float:
            count = min(self._copies, max(1, _CPU_SAMPLE_BYTES // (self.nbytes * math.ceil(rows / 8))))
            first, self._next_copy = self._next_copy, (self._next_copy + count) % self._copies
            return time_step(self.backend, self.backend.capture(partial(run_copies, first, count))) / count

        if self.backend.device.type == "cpu":
            return sample_some
        step = self.backend.capture(partial(run_copies, 0, self._copies))  # too slow to repeat for a sample
        step()
        return lambda: time_step(self.backend, step) / self._copies

    def seconds(self, rows: int, tile: Tile | None = None, samples: int = 9) -> float:
        """Returns the median time of one call."""
        timer = self.timer(rows, tile)
        return statistics.median(timer() for _ in range(samples))

    def _call(self, rows: int) -> Call:
        if rows not in self._calls:
            self._calls[rows] = self._build_call(rows)
        return self._calls[rows]

    def _buffer(self, rows: int, columns: int) -> Tensor:
        buffer = self.backend.zeros((rows, columns), self.backend.buffer_type)
        return buffer.copy_(self._inputs.normal(rows, columns))

    @abstractmethod
    def _build_call(self, rows: int) -> Call: ...
