"""The part of a request that the scheduler counts. The simulator's requests have it too."""

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import TypeVar


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Returns the key of a page with these tokens, after the page whose key is `previous`."""
    return blake2b(previous + array("i", tokens).tobytes(), digest_size=20).digest()


@dataclass(eq=False, slots=True)
class Scheduled:
    tokens: Sequence[int]
    """The prompt and the output so far."""
    block_table: list[int] = field(default_factory=list, init=False)
    computed: int = field(default=0, init=False)
    """Tokens that the target's KV holds."""
    published: int = field(default=0, init=False)
    """Pages offered to the prefix cache."""
    decoding: bool = field(default=False, init=False)
    cached_tokens: int = field(default=0, init=False)
    preemptions: int = field(default=0, init=False)

    @property
    def reusable(self) -> int:
        """The most tokens whose KV may come from the prefix cache. The rest must be run, for their logits."""
        return len(self.tokens) - 1

    @property
    def tokens_left(self) -> int:
        """The most tokens that the output may still get."""
        raise NotImplementedError

    def page_key(self, index: int, page_size: int) -> Hashable:
        """Returns a key that is equal for texts which are equal up to the end of this full page."""
        raise NotImplementedError


R = TypeVar("R", bound=Scheduled)
