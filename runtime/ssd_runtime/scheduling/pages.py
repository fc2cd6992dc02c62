"""Who holds each KV page."""


class PageAllocator:
    """Counts a page's holders. A page that none holds stays out of use until it is `recycle`d."""

    def __init__(self, pages: int) -> None:
        self.total = pages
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
        """Whether that was the last holder."""
        self._holders[page] -= 1
        return self._holders[page] == 0

    def recycle(self, page: int) -> None:
        self._free.append(page)
