"""Finds full pages by the text that leads up to their end."""

from collections import OrderedDict
from collections.abc import Hashable


class PrefixCache:
    def __init__(self) -> None:
        self._pages: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()
        """Cached pages that no request holds, the longest unused first."""

    def find(self, key: Hashable) -> int | None:
        return self._pages.get(key)

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def add(self, key: Hashable, page: int) -> None:
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def evict(self) -> int:
        page, _ = self.idle.popitem(last=False)
        del self._pages[self._keys.pop(page)]
        return page

    def clear(self) -> list[int]:
        """Forgets every page, and returns those that no request holds."""
        idle = list(self.idle)
        for table in (self._pages, self._keys, self.idle):
            table.clear()
        return idle
