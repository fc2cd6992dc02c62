"""Which slots each row sees."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ssd_kernels.operands import BatchLayout


def live_rows(layout: BatchLayout) -> Iterator[tuple[int, int]]:
    """Yields the index and position of every row that is not padding."""
    for row, start in enumerate(layout.positions.tolist()):
        if start >= 0:
            yield row, start + layout.offset


def request_of(layout: BatchLayout, row: int) -> int:
    return int(layout.packing.requests[row]) if layout.packing else row // layout.width


def visible_slots(layout: BatchLayout, row: int) -> Tensor:
    """Returns the slot of every position up to the row's own, in position order."""
    length, scratch = int(layout.positions[row]) + layout.offset + 1, layout.scratch
    paged = torch.arange(int(scratch.forks[row]) if scratch else length, device=layout.positions.device)
    pages = layout.block_tables[request_of(layout, row), paged // layout.page_size].long()
    slots = pages * layout.page_size + paged % layout.page_size
    return torch.cat([slots, scratch.slots[row, : length - len(paged)]]) if scratch else slots
