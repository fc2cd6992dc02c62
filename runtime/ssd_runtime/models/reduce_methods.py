"""The ways to add the ranks' partial sums, what each moves, and which one a row count gets."""

import math
from dataclasses import dataclass
from enum import IntEnum

from ssd_kernels.tiles import TileTable, find_tile
from ssd_runtime.errors import InputError

PEER_REDUCTION = "peer_reduction"
"""The name of one-shot reductions among an engine's fast paths."""
ONE_SHOT_BYTES = 8 << 20
"""By default, the most that one-shot reads from other ranks. NVLink needs as long for it as for slices."""
SECOND_COLLECTIVE_BYTES = 3 << 19
"""What slices must save to pay for their second collective: about 10 µs of NVLink."""
_MOST_PEER_ROWS = 256


class Method(IntEnum):
    """The values of a reduction's tile parameter `method`. The first three give the same bits."""

    GATHER = 0  # every rank receives every part
    SLICES = 1  # each rank adds and normalises a slice of the rows, and the results are gathered
    ONE_SHOT = 2  # one kernel reads the parts from the other ranks' memory
    ALL_REDUCE = 3  # adds in any order, so it is not deterministic


def peer_rows(hidden: int, ranks: int) -> int:
    """Returns the rows that peer memory holds: twice the default's, so that a search has a choice."""
    return max(1, min(_MOST_PEER_ROWS, 2 * ONE_SHOT_BYTES // (4 * hidden * (ranks - 1))))


@dataclass(frozen=True)
class ReduceShape:
    """A reduction over several ranks, with what decides the methods that it can use."""

    hidden: int
    ranks: int
    normed_bytes: int
    """Of one normalised value."""
    deterministic: bool = True
    has_peer_memory: bool = False

    @property
    def key(self) -> str:
        return f"reduce/{self.hidden}x{self.ranks}"

    def methods(self, rows: int) -> tuple[Method, ...]:
        """Returns the methods that can run at this row count."""
        usable = {
            Method.ONE_SHOT: self.has_peer_memory and rows <= peer_rows(self.hidden, self.ranks),
            Method.ALL_REDUCE: not self.deterministic,
        }
        return tuple(method for method in Method if usable.get(method, True))

    def received_bytes(self, method: Method, rows: int) -> int:
        """Returns what one rank takes in from the others."""
        share = math.ceil(rows / self.ranks)
        each = {
            Method.SLICES: share * (4 + self.normed_bytes),
            Method.ALL_REDUCE: 2 * 4 * rows / self.ranks,
        }.get(method, 4 * rows)
        return round(each * self.hidden * (self.ranks - 1))

    def default(self, rows: int) -> Method:
        whole = self.received_bytes(Method.GATHER, rows)
        if Method.ONE_SHOT in self.methods(rows) and whole <= ONE_SHOT_BYTES:
            return Method.ONE_SHOT
        if not self.deterministic:
            return Method.ALL_REDUCE
        saved = whole - self.received_bytes(Method.SLICES, rows)
        return Method.SLICES if saved >= SECOND_COLLECTIVE_BYTES else Method.GATHER

    def choose(self, table: TileTable, rows: int) -> Method:
        """Returns the table's method. One-shot gives way to the default where it cannot run."""
        tile = find_tile(table, self, rows, lambda _, count: {"method": self.default(count)})
        usable = self.methods(rows)
        if tile is None or (tile == {"method": Method.ONE_SHOT} and Method.ONE_SHOT not in usable):
            return self.default(rows)
        if set(tile) != {"method"} or tile["method"] not in usable:
            raise InputError(
                f"The tile for {self.key} at {rows} rows cannot run: it is {dict(tile)}, and its one "
                f"parameter, method, must be one of {list(map(int, usable))}. Retune."
            )
        return Method(tile["method"])
