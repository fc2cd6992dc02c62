"""A step's inputs: one buffer that the host fills and one copy takes to the device."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.operands import BatchLayout, Packing, Scratch
from ssd_kernels.settings import SETTINGS_WIDTH
from ssd_runtime.spec import Capacity
from ssd_runtime.steps.places import FORK, MOST_SLOTS, POSITION, SLOTS
from ssd_runtime.steps.segment import Segment

_ALIGNMENT = 16  # words; kernels are specialised on the alignment of their pointers


class InputBuffer:
    """Arrays of int32 with these shapes, as NumPy's on the host and as tensors on the device."""

    def __init__(self, backend: Backend, **shapes: tuple[int, ...]) -> None:
        sizes = [math.ceil(math.prod(shape) / _ALIGNMENT) * _ALIGNMENT for shape in shapes.values()]
        self._device = backend.zeros((sum(sizes),), torch.int32)
        self.nbytes = self._device.nbytes
        # Pageable memory is staged before the copy returns, so it can be refilled while the step runs.
        self._host = self._device if self._device.is_cpu else torch.zeros(sum(sizes), dtype=torch.int32)

        def fields(buffer: Tensor) -> dict[str, Tensor]:
            pieces = zip(torch.split(buffer, sizes), shapes.items(), strict=True)
            return {name: piece[: math.prod(shape)].view(shape) for piece, (name, shape) in pieces}

        self.host = {name: field.numpy() for name, field in fields(self._host).items()}
        self.device = fields(self._device)

    def upload(self, unused: int = 0) -> None:
        """Queues the copy. It may leave out the last `unused` words of the last array."""
        if self._host is not self._device:
            end = len(self._host) - unused
            self._device[:end].copy_(self._host[:end], non_blocking=True)


class StepInputs:
    """Room for `requests` segments of `width` tokens. A shorter segment is padded on the left.

    With `packed_rows`, the segments share that many rows. With `trees`, they may have `places`.
    """

    def __init__(
        self,
        backend: Backend,
        capacity: Capacity,
        requests: int,
        width: int,
        packed_rows: int = 0,
        trees: bool = False,
    ) -> None:
        self.requests, self.width, self.rows = requests, width, packed_rows or requests * width
        self._buffer = InputBuffer(
            backend,
            **dict.fromkeys(("tokens", "positions", "drafted"), (self.rows,)),
            last=(requests,),
            settings=(requests, SETTINGS_WIDTH),
            owners=(packed_rows,),
            starts=(requests + 1 if packed_rows else 0,),
            forks=(self.rows if trees else 0,),
            slots=(self.rows if trees else 0, MOST_SLOTS),
            block_tables=(requests, capacity.pages_for(capacity.max_context)),
        )
        fields, self.nbytes = self._buffer.device, self._buffer.nbytes
        self.tokens, self.settings = fields["tokens"], fields["settings"]
        self.drafted = fields["drafted"]
        """The token that follows each row, where the rejection rule is to judge it; otherwise -1."""
        pages = fields["block_tables"], capacity.page_size
        scratch = Scratch(fields["forks"], fields["slots"]) if trees else None
        packing = Packing(fields["owners"], fields["starts"]) if packed_rows else None
        self.layout = BatchLayout(width, fields["positions"], *pages, 0, scratch, packing)
        self.last_layout = BatchLayout(1, fields["last"], *pages)
        self.fill([])

    def leading(self, rows: int) -> "StepInputs":
        """Returns packed inputs of fewer rows that share this buffer."""
        part, layout = copy(self), self.layout
        part.rows, part.nbytes = rows, 0
        part.tokens, part.drafted = self.tokens[:rows], self.drafted[:rows]
        scratch = layout.scratch and Scratch(layout.scratch.forks[:rows], layout.scratch.slots[:rows])
        packing = layout.packing and Packing(layout.packing.requests[:rows], layout.packing.starts)
        part.layout = replace(layout, positions=layout.positions[:rows], scratch=scratch, packing=packing)
        return part

    def last(self, matrix: Tensor) -> Tensor:
        """Returns the rows of `matrix` that `last_layout` describes. The step must not be packed."""
        return matrix[self.width - 1 :: self.width]

    def fill(self, segments: Sequence[Segment], judged: Mapping[int, int] | None = None) -> list[slice]:
        """Writes the segments to the device, and returns the rows of each.

        By segment, `judged` counts the leading drafted tokens that are under the rejection rule.
        """
        host, ends = self._buffer.host, self._ends(segments)
        tokens, positions = host["tokens"], host["positions"]
        for name in ("positions", "drafted", "last"):
            host[name].fill(-1)
        spans = [slice(end - len(each.tokens), end) for each, end in zip(segments, ends, strict=False)]
        for index, (segment, rows) in enumerate(zip(segments, spans, strict=True)):
            tokens[rows] = segment.tokens
            if (places := segment.places) is not None:
                positions[rows], host["forks"][rows] = places[:, POSITION], places[:, FORK]
                host["slots"][rows] = places[:, SLOTS:]
            else:
                positions[rows] = range(segment.start, segment.end)
                if self.layout.scratch:
                    host["forks"][rows] = positions[rows] + 1
            host["last"][index] = segment.end - 1
            host["settings"][index] = np.frombuffer(segment.settings, np.int32)
            host["block_tables"][index, : len(segment.block_table)] = segment.block_table
        for index, count in (judged or {}).items():
            host["drafted"][spans[index]][:count] = tokens[spans[index]][1 : count + 1]
        if self.layout.packing:
            host["starts"][1:] = ends
            host["owners"][: self.rows] = host["starts"][1:].searchsorted(np.arange(self.rows), "right")
        self._buffer.upload(host["block_tables"][len(segments) :].size)
        return spans

    def _ends(self, segments: Sequence[Segment]) -> Sequence[int]:
        """Returns where each request's rows end. The padding goes to the last ones that have room."""
        if not self.layout.packing:
            return range(self.width, self.rows + 1, self.width)
        lengths = [len(each.tokens) for each in segments] + [0] * (self.requests - len(segments))
        least = range(self.rows - (self.requests - 1) * self.width, self.rows + 1, self.width)
        return list(map(max, accumulate(lengths), least))
