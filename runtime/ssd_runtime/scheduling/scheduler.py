"""First come, first served. When pages run out, the youngest request gives up its own."""

from collections import deque

from ssd_runtime.requests.request import Request
from ssd_runtime.scheduling.pages import PageAllocator
from ssd_runtime.scheduling.prefix_cache import PrefixCache, page_key
from ssd_runtime.spec import Capacity


class Scheduler:
    def __init__(self, capacity: Capacity, prefix_cache: bool = True) -> None:
        self._capacity, self._page_size, self._caching = capacity, capacity.page_size, prefix_cache
        self._pages, self._cache = PageAllocator(capacity.kv_pages), PrefixCache()
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.preemptions = 0
        self.prefill_chunk = capacity.prefill_chunk

    @property
    def free_pages(self) -> int:
        return self._pages.free + len(self._cache.idle)

    def next_prefill(self) -> Request | None:
        """One request prefills at a time, so that the next can reuse its pages."""
        if self.running and not self.running[-1].decoding:
            return self.running[-1]
        if self.waiting and len(self.running) < self._capacity.max_batch and self._admit(self.waiting[0]):
            self.running.append(self.waiting.popleft())
            return self.running[-1]
        return None

    def next_batch(self) -> list[Request]:
        """The decoding requests, each with a slot for its last token."""
        for request in list(self.running):
            while request.decoding and not self.reserve(request, len(request.tokens)):
                self._preempt(self.running[-1])
        return [request for request in self.running if request.decoding]

    def reserve(self, request: Request, tokens: int) -> bool:
        """Give the request pages for this many tokens, if there are enough."""
        missing = -(-tokens // self._page_size) - len(request.block_table)
        if missing > self.free_pages:
            return False
        for _ in range(missing):
            if not self._pages.free:
                self._pages.recycle(self._cache.evict())
            request.block_table.append(self._pages.allocate())
        return True

    def publish(self, request: Request) -> None:
        """Offer the prefix cache the pages that the request has filled."""
        if not self._caching:
            return
        full = request.computed // self._page_size
        for index in range(request.published, full):
            self._cache.add(self._key(request, index), request.block_table[index])
        drafted = min(full, request.draft_computed // self._page_size)
        pages = request.block_table[request.draft_published : drafted]
        self._cache.drafted.update(page for page in pages if page in self._cache)
        request.published, request.draft_published = full, drafted

    def remove(self, request: Request) -> bool:
        """False if the request has left already."""
        if request in self.running:
            self._release(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        else:
            return False
        return True

    def forget_draft(self) -> None:
        self._cache.drafted.clear()
        for request in self.running:
            request.forget_draft()

    def clear_prefix_cache(self) -> None:
        for page in self._cache.clear():
            self._pages.recycle(page)

    def _admit(self, request: Request) -> bool:
        cached = self._cached_pages(request)
        needed = -(-len(request.tokens) // self._page_size) - len(cached)
        revived = sum(page in self._cache.idle for page in cached)
        # A spare page for each running request keeps a newcomer from being preempted at once.
        if needed + revived + len(self.running) > self.free_pages:
            return False
        for page in cached:
            self._pages.hold(page)
            self._cache.idle.pop(page, None)
        drafted = next((i for i, page in enumerate(cached) if page not in self._cache.drafted), len(cached))
        request.block_table = list(cached)
        request.published, request.computed = len(cached), len(cached) * self._page_size
        request.draft_published, request.draft_computed = drafted, drafted * self._page_size
        if not request.preemptions:
            request.cached_tokens = request.computed
        return self.reserve(request, len(request.tokens))

    def _cached_pages(self, request: Request) -> list[int]:
        """The last token is always run, for its logits."""
        pages: list[int] = []
        for index in range((len(request.tokens) - 1) // self._page_size if self._caching else 0):
            if (page := self._cache.find(self._key(request, index))) is None:
                break
            pages.append(page)
        return pages

    def _key(self, request: Request, index: int) -> bytes:
        keys, size = request.page_keys, self._page_size
        for page in range(len(keys), index + 1):
            keys.append(page_key(keys[-1] if keys else b"", request.tokens[page * size : (page + 1) * size]))
        return keys[index]

    def _preempt(self, request: Request) -> None:
        self._release(request)
        request.preemptions += 1
        self.preemptions += 1
        self.waiting.appendleft(request)

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        for page in reversed(request.block_table):  # a text's last pages are evicted before its first
            if not self._pages.drop(page):
                continue
            if page in self._cache:
                self._cache.idle[page] = None
            else:
                self._pages.recycle(page)
        request.block_table, request.computed, request.decoding = [], 0, False
        request.forget_draft()
