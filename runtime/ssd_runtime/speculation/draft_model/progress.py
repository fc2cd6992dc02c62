"""Which tokens and pages the draft has KV for, and when it catches up. The simulator runs this too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

from ssd_runtime.policy import Strategy
from ssd_runtime.requests.scheduled import R
from ssd_runtime.spec import Capacity
from ssd_runtime.steps.sizes import draft_chunk, query_tokens


@dataclass(slots=True)
class _Progress:
    target_pages: int
    """Pages that the target had filled at the latest `_track_pages`."""
    draft_pages: int = 0
    """Those of them that the draft had filled too."""
    computed: int = 0
    """Tokens that the draft has KV for. It may lag behind the target's count."""


class DraftProgress(Generic[R]):
    """Counts what the draft has read of each request. It uses the target's page numbers and prefixes."""

    def __init__(
        self, capacity: Capacity, context: int, worker: bool, prefill: Callable[[R, int, int], bool]
    ) -> None:
        """`prefill(request, start, end)` has the draft run those tokens, and returns False if it cannot."""
        self.capacity = capacity
        self._context, self._worker, self._prefill = context, worker, prefill
        self._progress: dict[R, _Progress] = {}
        self._filled_pages: set[int] = set()  # of the target's full pages, those that have the draft's KV too

    def computed(self, request: R) -> int:
        return self._progress[request].computed

    def follow(self, request: R, end: int, strategy: Strategy) -> None:
        """Follows the target, which is about to read the prompt up to `end`, if the request is to speculate.

        A worker reads the same chunk meanwhile. On the target's device the draft stays a chunk behind, so
        it reads the last after the first token, and none for a request that a burst soon takes to AR.
        """
        is_first = request not in self._progress
        if is_first:
            self._progress[request] = _Progress(request.computed // self.capacity.page_size)
        if strategy.uses_draft and request.tokens_left > 1 and (self._worker or not is_first):
            self._catch_up(request, end if self._worker else request.computed, draft_chunk(self.capacity))
        self._track_pages(request, end)

    def eligible(self, batch: Sequence[R], strategy: Strategy) -> list[R]:
        """Returns the requests that the draft can continue, after one chunk of catching up among them all."""
        eligible, allowance, most = [], draft_chunk(self.capacity), query_tokens(strategy)
        for request in batch:
            length, progress = len(request.tokens), self._progress[request]
            if length + strategy.lookahead > self._context:
                continue
            if length - progress.computed > most:
                allowance -= self._catch_up(request, length - 1, allowance)
            if length - progress.computed <= most:
                eligible.append(request)
        return eligible

    def commit(self, request: R, unwritten: int | None) -> None:
        """Notes a round. The draft lacks KV for `unwritten` accepted tokens, or if None took no part."""
        if unwritten is not None:
            self._progress[request].computed = request.computed - unwritten
        self._track_pages(request, request.computed)

    def keep_near(self, request: R, strategy: Strategy) -> None:
        """Catches up if one more round without the draft could leave it over a chunk behind."""
        chunk = draft_chunk(self.capacity)
        if request.computed - self.computed(request) + strategy.lookahead >= chunk:
            self._catch_up(request, request.computed, chunk)

    def release(self, request: R) -> None:
        self._progress.pop(request, None)

    def lose_kv(self) -> None:
        self._filled_pages.clear()
        for progress in self._progress.values():
            progress.computed = progress.draft_pages = 0

    def _catch_up(self, request: R, end: int, most: int) -> int:
        """Prefills the draft by at most `most` tokens towards `end`, and returns their number."""
        progress, table = self._progress[request], request.block_table
        while (
            progress.draft_pages < progress.target_pages and table[progress.draft_pages] in self._filled_pages
        ):
            progress.draft_pages += 1  # filled for another request with this prefix
        start = progress.computed = max(progress.computed, progress.draft_pages * self.capacity.page_size)
        end = min(end, start + most)
        if len(request.tokens) >= self._context or end <= start or not self._prefill(request, start, end):
            return 0
        progress.computed = end
        self._track_pages(request, request.computed)
        return end - start

    def _track_pages(self, request: R, target_computed: int) -> None:
        """Records which full pages hold the draft's KV too, before the prefix cache can offer them."""
        progress, table, size = self._progress[request], request.block_table, self.capacity.page_size
        target_pages = target_computed // size
        draft_pages = min(target_pages, progress.computed // size)
        # A page that the target has just filled may still be listed for the text that it held before.
        self._filled_pages.difference_update(table[progress.target_pages : target_pages])
        self._filled_pages.update(table[progress.draft_pages : draft_pages])
        progress.target_pages, progress.draft_pages = target_pages, draft_pages
