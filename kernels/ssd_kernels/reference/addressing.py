"""Which slots each row sees."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ssd_kernels.operands import BatchLayout


def live_rows(rows: BatchLayout) -> Iterator[tuple[int, int]]:
    """The index and position of every row that is not padding."""
    for row, start in enumerate(rows.positions.tolist()):
        if start >= 0:
            yield row, start + rows.offset


def visible_slots(rows: BatchLayout, row: int) -> Tensor:
    """The slot of every position up to the row's own, in position order."""
    start, device = int(rows.positions[row]), rows.positions.device
    paged = torch.arange(start if rows.scratch else start + rows.offset + 1, device=device)
    pages = rows.block_tables[row // rows.width, paged // rows.page_size].long()
    slots = pages * rows.page_size + paged % rows.page_size
    if rows.scratch is None:
        return slots
    own = rows.scratch.first_slot + row * rows.scratch.stride
    return torch.cat([slots, own + torch.arange(rows.offset + 1, device=device)])
