"""Seeded operands, equal for the back end under test and the reference, with canary values around them."""

import math

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.operands import BatchLayout, Scratch

_FENCE = 64  # elements before and after each operand, and between a matrix's rows
_INT_CANARY = -12345


class CaseInputs:
    def __init__(self, backend: Backend, buffer_type: torch.dtype, seed: int) -> None:
        """Seeds the generator. Buffers hold values that the tested back end's `buffer_type` can represent."""
        self.backend = backend
        self._buffer_type = buffer_type
        self._generator = torch.Generator().manual_seed(seed)
        self._fenced: list[tuple[Tensor, Tensor]] = []

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def integers(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self._generator, dtype=torch.int32)

    def place(self, values: Tensor, *, strided: bool = False) -> Tensor:
        """Copies values to the device between canaries. A float canary is NaN, so that reading one shows."""
        wide = (*values.shape[:-1], values.shape[-1] + (_FENCE if strided else 0))
        canary = math.nan if values.is_floating_point() else _INT_CANARY
        whole = torch.full((math.prod(wide) + 2 * _FENCE,), canary, dtype=values.dtype)
        whole = whole.to(self.backend.device)
        inner = whole[_FENCE:-_FENCE].view(wide)[..., : values.shape[-1]].copy_(values)
        self._fenced.append((whole, inner))
        return inner

    def matrix(self, rows: int, columns: int, scale: float = 1.0) -> Tensor:
        return self.place(self.normal(rows, columns) * scale, strided=True)

    def buffer(self, rows: int, columns: int) -> Tensor:
        values = self.normal(rows, columns).to(self._buffer_type)
        return self.place(values.to(self.backend.buffer_type), strided=True)

    def layout(
        self, positions: list[list[int]], page_size: int, offset: int = 0, branches: bool = False
    ) -> tuple[BatchLayout, int]:
        """Returns a layout of each request's positions on shuffled pages, and its number of slots."""
        flat = [position for request in positions for position in request]
        pages = (max(0, *flat) + offset) // page_size + 1
        order = torch.randperm(len(positions) * pages, generator=self._generator)
        block_tables = self.place(order.int().view(len(positions), pages))
        paged, stride = len(order) * page_size, offset + 2
        scratch = Scratch(paged, stride) if branches else None
        placed = self.place(torch.tensor(flat, dtype=torch.int32))
        layout = BatchLayout(len(positions[0]), placed, block_tables, page_size, offset, scratch)
        return layout, paged + (len(flat) * stride if branches else 0)

    def canaries_alive(self) -> bool:
        for whole, inner in self._fenced:
            alive = whole.isnan() if whole.is_floating_point() else whole == _INT_CANARY
            alive.as_strided(inner.shape, inner.stride(), inner.storage_offset()).fill_(True)
            if not alive.all():
                return False
        return True
