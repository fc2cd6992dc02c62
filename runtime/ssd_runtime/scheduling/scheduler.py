"""Schedules requests in order of arrival. When pages run out, the youngest request is preempted."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple

from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.requests.scheduled import R
from ssd_runtime.scheduling.pages import PageAllocator
from ssd_runtime.scheduling.prefix_cache import PrefixCache
from ssd_runtime.spec import Capacity


class Chunk(NamedTuple, Generic[R]):
    """The tokens of a prompt that one step reads."""

    request: R
    start: int
    end: int
    is_last: bool


class Step(NamedTuple, Generic[R]):
    """What one pass of the target runs."""

    strategy: Strategy
    batch: list[R]
    """The requests that decode a round."""
    with_room: list[R]
    """Those of them that have pages and context for a proposal. Empty under AR."""
    chunks: list[Chunk[R]]


class Scheduler(Generic[R]):
    def __init__(self, capacity: Capacity, prefix_cache: bool, on_release: Callable[[R], None]) -> None:
        """Starts with every page free. `on_release` gets each request that ends or is preempted."""
        self._on_release = on_release
        self.capacity = capacity
        """Its `max_batch` and `prefill_chunk` may be changed."""
        self._page_size, self._caching = capacity.page_size, prefix_cache
        self._pages, self._cache = PageAllocator(capacity.kv_pages), PrefixCache()
        self.waiting: deque[R] = deque()
        self.running: list[R] = []  # oldest first; only the last can be part way through its prompt
        self.preemptions = 0

    @property
    def free_pages(self) -> int:
        return self._pages.free + len(self._cache.idle)

    def schedule(self, policy: Policy) -> Step[R]:
        """Plans a round for every decoding request, and gives what it leaves of the budget to prompts."""
        batch = self._next_batch()
        prompt = self.running[-1] if len(batch) < len(self.running) else self._admit_next([])
        # While prompts are read, the policy follows the batch that they will make.
        size = min(len(self.running) + len(self.waiting), self.capacity.max_batch) if prompt else len(batch)
        strategy, chunks = policy.at(size or 1), list[Chunk[R]]()
        room = self.capacity.prompt_room(len(batch) * (strategy.most_drafted + 1))
        while prompt:
            start, end = prompt.computed, min(prompt.computed + room, len(prompt.tokens))
            chunks.append(Chunk(prompt, start, end, end == len(prompt.tokens)))
            room -= end - start
            prompt = self._admit_next(chunks) if room else None
        ahead = strategy.lookahead
        with_room = [each for each in batch if self.reserve(each, len(each.tokens) + ahead)] if ahead else []
        return Step(strategy, batch, with_room, chunks)

    def reserve(self, request: R, tokens: int) -> bool:
        """Gives the request pages for this many tokens. Returns False if they exceed the pool or context."""
        missing = self.capacity.pages_for(tokens) - len(request.block_table)
        if missing > self.free_pages or tokens > self.capacity.max_context:
            return False
        for _ in range(missing):
            if not self._pages.free:
                self._pages.recycle(self._cache.evict())
            request.block_table.append(self._pages.allocate())
        return True

    def publish(self, request: R) -> None:
        """Offers the prefix cache the pages that the request has filled."""
        if not self._caching:
            return
        full = request.computed // self._page_size
        for index in range(request.published, full):
            self._cache.add(request.page_key(index, self._page_size), request.block_table[index])
        request.published = full

    def remove(self, request: R) -> bool:
        """Removes the request and frees its pages. Returns False if it had already left."""
        if request in self.running:
            self._release(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        else:
            return False
        return True

    def clear_prefix_cache(self) -> None:
        for page in self._cache.clear():
            self._pages.recycle(page)

    def _next_batch(self) -> list[R]:
        """Returns the decoding requests, each with a slot for its last token. It may preempt for those."""
        for request in list(self.running):
            while request.decoding and not self.reserve(request, len(request.tokens)):
                self._preempt(self.running[-1])
        return [request for request in self.running if request.decoding]

    def _admit_next(self, reading: Sequence[Chunk[R]]) -> R | None:
        if (
            self.waiting
            and len(self.running) < self.capacity.max_batch
            and self._admit(self.waiting[0], reading)
        ):
            self.running.append(self.waiting.popleft())
            return self.running[-1]
        return None

    def _admit(self, request: R, reading: Sequence[Chunk[R]]) -> bool:
        cached = self._cached_pages(request)
        if any(self._fills_page(chunk, request, len(cached)) for chunk in reading):
            return False  # the next step finds that page in the cache
        needed = self.capacity.pages_for(len(request.tokens)) - len(cached)
        revived = sum(page in self._cache.idle for page in cached)
        # A spare page for each running request keeps a new one from being preempted at once.
        if needed + revived + len(self.running) > self.free_pages:
            return False
        for page in cached:
            self._pages.hold(page)
            self._cache.idle.pop(page, None)
        request.block_table = list(cached)
        request.published, request.computed = len(cached), len(cached) * self._page_size
        if not request.preemptions:
            request.cached_tokens = request.computed
        return self.reserve(request, len(request.tokens))

    def _cached_pages(self, request: R) -> list[int]:
        """Returns the cached pages of the request's prefix."""
        if not self._caching:
            return []
        pages: list[int] = []
        for index in range(request.reusable // self._page_size):
            if (page := self._cache.find(request.page_key(index, self._page_size))) is None:
                break
            pages.append(page)
        return pages

    def _fills_page(self, chunk: Chunk[R], request: R, index: int) -> bool:
        """Tells whether the chunk completes a page that the request could reuse at this index."""
        size = self._page_size
        if not self._caching or not chunk.start < (index + 1) * size <= min(chunk.end, request.reusable):
            return False
        return chunk.request.page_key(index, size) == request.page_key(index, size)

    def _preempt(self, request: R) -> None:
        self._release(request)
        request.preemptions += 1
        self.preemptions += 1
        self.waiting.appendleft(request)

    def _release(self, request: R) -> None:
        self.running.remove(request)
        for page in reversed(request.block_table):  # a text's last pages are evicted before its first
            if not self._pages.drop(page):
                continue
            if page in self._cache:
                self._cache.idle[page] = None
            else:
                self._pages.recycle(page)
        request.block_table, request.computed, request.decoding = [], 0, False
        self._on_release(request)
