"""One request's share of a step."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ssd_kernels.settings import SETTINGS_WIDTH
from ssd_runtime.steps.places import Places


@dataclass(frozen=True, slots=True)
class Segment:
    tokens: Sequence[int]
    start: int
    """The position of the first token."""
    block_table: Sequence[int]
    settings: bytes
    places: Places | None = None
    """Where the tokens stand, unless they follow each other in pages."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def split_last(self) -> tuple["Segment", "Segment"]:
        """Returns all but the last token, and the last."""
        last = replace(self, tokens=self.tokens[-1:], start=self.end - 1)
        return replace(self, tokens=self.tokens[:-1]), last

    def to_bytes(self) -> bytes:
        words = [self.start, len(self.tokens), len(self.block_table), *self.tokens, *self.block_table]
        places = b"" if self.places is None else self.places.tobytes()
        return self.settings + array("i", words).tobytes() + places

    @classmethod
    def from_bytes(cls, data: bytes) -> "Segment":
        words = np.frombuffer(data, np.int32)[SETTINGS_WIDTH:]
        start, count, pages = words[:3].tolist()
        listed, rest = words[3 : 3 + count + pages].tolist(), words[3 + count + pages :]
        places = rest.reshape(count, -1) if len(rest) else None
        return cls(listed[:count], start, listed[count:], data[: 4 * SETTINGS_WIDTH], places)
