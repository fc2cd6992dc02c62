"""One request's share of a step."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from ssd_kernels.settings import SETTINGS_WIDTH


@dataclass(frozen=True, slots=True)
class Segment:
    tokens: Sequence[int]
    start: int
    """The position of the first token."""
    block_table: Sequence[int]
    settings: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def to_bytes(self) -> bytes:
        words = array("i", [self.start, len(self.tokens), *self.tokens, *self.block_table])
        return self.settings + words.tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Segment":
        start, count, *rest = array("i", data[4 * SETTINGS_WIDTH :])
        return cls(rest[:count], start, rest[count:], data[: 4 * SETTINGS_WIDTH])
