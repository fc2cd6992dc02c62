"""The engine's bookkeeping for its draft: which requests can speculate, and what the draft has read."""

from collections.abc import Sequence

from ssd_runtime.policy import Strategy
from ssd_runtime.requests.request import Request
from ssd_runtime.scheduling.scheduler import Scheduler
from ssd_runtime.speculation.proposer import Draft, Proposal, Query
from ssd_runtime.timeline import WAIT, TimelineRecorder

_UNREAD = 2  # tokens that a query can carry; a longer gap is prefilled first


class Speculation:
    def __init__(
        self, draft: Draft, scheduler: Scheduler, context: int, chunk: int, timeline: TimelineRecorder
    ):
        """`context` is the lower of the draft's and the engine's. `chunk` bounds a round's catching up."""
        self._draft, self._scheduler, self._timeline = draft, scheduler, timeline
        self._context, self._chunk = context, chunk
        self._restarts = draft.restarts

    def poll(self) -> None:
        self._draft.poll()
        if self._restarts != self._draft.restarts:
            self._restarts = self._draft.restarts
            self._scheduler.forget_draft()

    def catch_up(self, request: Request, end: int) -> int:
        """Have the draft read at most one chunk towards `end`. Returns the number of tokens."""
        start, end = request.draft_computed, min(end, request.draft_computed + self._chunk)
        if not self._draft.ready or len(request.tokens) >= self._context or end <= start:
            return 0
        self._draft.prefill(request.segment(start, end))
        request.draft_computed = end
        return end - start

    def propose(self, batch: Sequence[Request], strategy: Strategy) -> dict[Request, Proposal]:
        """A request that is left out decodes plainly in this round."""
        if not strategy.lookahead or not self._draft.ready:
            return {}
        with self._timeline.span("target", WAIT) as notes:
            requests = self._able(batch, strategy.lookahead)
            queries = [self._query(request, strategy) for request in requests]
            proposals = self._draft.propose(queries, strategy) if queries and self._draft.ready else None
            if not proposals:
                return {}
            hits = [proposal.hit for proposal in proposals]
            notes.update(hits=hits.count(True), misses=hits.count(False))
        return dict(zip(requests, proposals, strict=True))

    def settle(self, request: Request, strategy: Strategy, accepted: int) -> None:
        """After a round under `strategy`, once the request's tokens are appended."""
        request.outcome = (strategy, accepted) if strategy.branches else None
        if strategy.lookahead:
            # A chain never reads its own last token; the pass before the branches does.
            unread = accepted == strategy.lookahead and not strategy.branches
            request.draft_computed = request.computed - unread

    def _able(self, batch: Sequence[Request], lookahead: int) -> list[Request]:
        able, allowance = [], self._chunk
        for request in batch:
            length = len(request.tokens)
            if length + lookahead > self._context:
                continue
            if length - request.draft_computed > _UNREAD:
                allowance -= self.catch_up(request, min(length - 1, request.draft_computed + allowance))
            if length - request.draft_computed <= _UNREAD and self._scheduler.reserve(
                request, length + lookahead
            ):
                able.append(request)
        return able

    def _query(self, request: Request, strategy: Strategy) -> Query:
        accepted = request.outcome[1] if request.outcome and request.outcome[0] == strategy else None
        by_ngram = accepted is not None and strategy.fallback == "ngram"
        return Query(
            request.id,
            request.segment(request.draft_computed, len(request.tokens)),
            accepted,
            wants_q=request.sampled and strategy.acceptance == "rejection",
            ngram=request.ngrams.propose(request.tokens, strategy.lookahead) if by_ngram else (),
        )
