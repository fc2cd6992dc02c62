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


def visible_slots(layout: BatchLayout, row: int) -> Tensor:
    """Returns the slot of every position up to the row's own, in position order."""
    start, device = int(layout.positions[row]), layout.positions.device
    paged = torch.arange(start if layout.scratch else start + layout.offset + 1, device=device)
    pages = layout.block_tables[row // layout.width, paged // layout.page_size].long()
    slots = pages * layout.page_size + paged % layout.page_size
    if layout.scratch is None:
        return slots
    own = layout.scratch.first_slot + row * layout.scratch.stride
    return torch.cat([slots, own + torch.arange(layout.offset + 1, device=device)])
