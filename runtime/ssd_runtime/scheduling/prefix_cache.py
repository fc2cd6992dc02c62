"""Finds full pages by the text that leads up to their end."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    return blake2b(previous + array("i", tokens).tobytes(), digest_size=20).digest()


class PrefixCache:
    def __init__(self) -> None:
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self.idle: dict[int, None] = {}
        """Cached pages that no request holds, the longest unused first."""

    def find(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def add(self, key: bytes, page: int) -> None:
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def evict(self) -> int:
        page = next(iter(self.idle))
        del self.idle[page], self._pages[self._keys.pop(page)]
        return page

    def clear(self) -> list[int]:
        """Forgets every page, and returns those that no request holds."""
        idle = list(self.idle)
        for table in (self._pages, self._keys, self.idle):
            table.clear()
        return idle
