"""The memory in which one machine's ranks leave their partial sums for each other to read."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

SLOTS = 3
MOST_RANKS = 32
_HEADER_BYTES = 512  # a flag for each rank, then a count of reductions for each slot
_ALIGNMENT = 256


@dataclass(frozen=True)
class PeerBuffers:
    """One rank's view of every rank's block. The blocks have one size, and start as zeros.

    All ranks make the same reductions in the same order, and two in a row never use the same slot. So
    when a rank ends a reduction, every rank has ended the one before, and that one's slot is free again.
    """

    rank: int
    memory: Tensor
    """This rank's block: contiguous, of any type, and `nbytes(...)` long."""
    addresses: Tensor
    """int64 [ranks], on the device: where each rank's block lies in this process."""
    stop: Tensor
    """int32 [1] in host memory, pinned for a GPU. Once it is not 0, reductions end with wrong values."""

    @staticmethod
    def nbytes(rows: int, hidden: int) -> int:
        """Returns the size of a block for reductions of up to `rows` rows."""
        return _HEADER_BYTES + SLOTS * math.ceil(4 * rows * hidden / _ALIGNMENT) * _ALIGNMENT

    def offset(self, slot: int, rows: int, hidden: int) -> int:
        """Returns where a slot starts in a block, in fp32 values."""
        slot_bytes = (self.memory.nbytes - _HEADER_BYTES) // (SLOTS * _ALIGNMENT) * _ALIGNMENT
        if not 0 <= slot < SLOTS or 4 * rows * hidden > slot_bytes or len(self.addresses) > MOST_RANKS:
            raise ValueError(f"Peer memory has no slot {slot} of {rows} x {hidden} values for these ranks.")
        return (_HEADER_BYTES + slot * slot_bytes) // 4

    def part(self, slot: int, rows: int, hidden: int) -> Tensor:
        """Returns the fp32 matrix that this rank writes its partial sums to."""
        first = self.offset(slot, rows, hidden)
        return self.memory.view(-1).view(torch.float32)[first : first + rows * hidden].view(rows, hidden)
