"""Allocates KV pages and counts their holders."""


class PageAllocator:
    """The free list and each page's holder count. A page with no holder is free only once `recycle`d."""

    def __init__(self, pages: int) -> None:
        self._holders = [0] * pages
        self._free = list(reversed(range(pages)))

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self) -> int:
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        self._holders[page] += 1

    def drop(self, page: int) -> bool:
        """Removes one holder, and returns whether it was the last."""
        self._holders[page] -= 1
        return self._holders[page] == 0

    def recycle(self, page: int) -> None:
        self._free.append(page)
