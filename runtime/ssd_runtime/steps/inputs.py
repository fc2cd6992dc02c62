"""A step's inputs: one buffer that the host fills and one copy takes to the device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.operands import BatchLayout
from ssd_kernels.settings import SETTINGS_WIDTH
from ssd_runtime.spec import Capacity
from ssd_runtime.steps.segment import Segment

_ALIGNMENT = 16  # words; kernels are specialised on the alignment of their pointers


class StepInputs:
    """Room for `requests` segments of `width` tokens. A shorter segment is padded on the left."""

    def __init__(self, backend: Backend, capacity: Capacity, requests: int, width: int) -> None:
        self.requests, self.width = requests, width
        pages = capacity.pages_for(capacity.max_context)
        columns = [width, width, width, 1, SETTINGS_WIDTH, pages]
        sizes = [math.ceil(requests * count / _ALIGNMENT) * _ALIGNMENT for count in columns]
        self._device = backend.zeros((sum(sizes),), torch.int32)
        self.nbytes = self._device.nbytes
        # Pageable memory is staged before the copy returns, so it can be refilled while the step runs.
        self._host = self._device if self._device.is_cpu else torch.zeros(sum(sizes), dtype=torch.int32)

        def fields(buffer: Tensor) -> list[Tensor]:
            pieces = zip(torch.split(buffer, sizes), columns, strict=True)
            return [piece[: requests * count].view(requests, count) for piece, count in pieces]

        self._fields = [field.numpy() for field in fields(self._host)]
        tokens, positions, drafted, last, self.settings, block_tables = fields(self._device)
        self.tokens = tokens.flatten()
        self.drafted = drafted.flatten()
        """The token that follows each row, where the rejection rule is to judge it; otherwise -1."""
        self.layout = BatchLayout(width, positions.flatten(), block_tables, capacity.page_size)
        self.last_layout = BatchLayout(1, last.flatten(), block_tables, capacity.page_size)
        self.fill([])

    def last(self, matrix: Tensor) -> Tensor:
        """Returns the rows of `matrix` that `last_layout` describes."""
        return matrix[self.width - 1 :: self.width]

    def fill(self, segments: Sequence[Segment], under_rejection: Sequence[int] = ()) -> None:
        """Writes the segments to the device. `under_rejection` indexes those under the rejection rule."""
        tokens, positions, drafted, last, settings, block_tables = self._fields
        positions.fill(-1)
        drafted.fill(-1)
        last.fill(-1)
        for index, segment in enumerate(segments):
            first = self.width - len(segment.tokens)
            tokens[index, first:] = segment.tokens
            positions[index, first:] = range(segment.start, segment.end)
            last[index] = segment.end - 1
            settings[index] = np.frombuffer(segment.settings, np.int32)
            block_tables[index, : len(segment.block_table)] = segment.block_table
        for index in under_rejection:
            drafted[index, :-1] = tokens[index, 1:]
        if self._host is not self._device:
            self._device.copy_(self._host, non_blocking=True)
