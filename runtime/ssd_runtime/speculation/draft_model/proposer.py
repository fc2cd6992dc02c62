"""The proposer that uses a draft model. It tracks which tokens and pages the draft has KV for."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ssd_kernels.backend import Backend
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.placement import Binding
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.requests.request import Request
from ssd_runtime.spec import EngineSpec, Options, Tiles
from ssd_runtime.speculation.draft_model.client import RemoteDraft
from ssd_runtime.speculation.draft_model.runner import LocalDraft, draft_source, load_draft
from ssd_runtime.speculation.draft_model.wire import Query
from ssd_runtime.speculation.matching import LONGEST_NGRAM, Matcher
from ssd_runtime.speculation.proposer import Proposal, Proposer, ProposerStatus
from ssd_runtime.steps.places import trunk_length
from ssd_runtime.steps.sizes import draft_chunk, draft_sizes, query_tokens
from ssd_runtime.timeline import WAIT, Span, TimelineRecorder


@dataclass(slots=True)
class _Progress:
    computed: int
    """Tokens that the draft has KV for. It may lag behind the target's count."""
    target_pages: int
    """Pages that the target had filled at the latest `_track_pages`."""
    draft_pages: int
    """Those of them that the draft had filled too."""
    outcome: tuple[Strategy, int] | None = None
    """The latest round's strategy and last accepted node, if SSD drafted branches for that round."""
    ngrams: Matcher = field(default_factory=lambda: Matcher(LONGEST_NGRAM))


class DraftModelProposer(Proposer):
    """Proposes a draft model's tokens. Its KV uses the target's page numbers, so both share a prefix."""

    _draft: LocalDraft | RemoteDraft

    def __init__(self, spec: EngineSpec, binding: Binding, options: Options, timeline: TimelineRecorder):
        self._spec, self._timeline = spec, timeline
        self._context = read_config(draft_source(spec)).context
        self._chunk, self._page_size = draft_chunk(spec.capacity), spec.capacity.page_size
        self._progress: dict[Request, _Progress] = {}
        self._filled_pages: set[int] = set()  # of the target's full pages, those that have the draft's KV too
        self._restarts, self._scratch = 0, draft_sizes(spec.policy, spec.capacity).scratch
        self._worker: RemoteDraft | None = None
        if spec.placement.draft_is_worker and binding.draft:
            self._draft = self._worker = RemoteDraft(spec, binding.draft, options)

    def prefill(self, request: Request, end: int, strategy: Strategy) -> None:
        if request not in self._progress:
            cached = request.computed // self._page_size
            filled = 0
            while filled < cached and request.block_table[filled] in self._filled_pages:
                filled += 1
            self._progress[request] = _Progress(filled * self._page_size, cached, filled)
        if strategy.uses_draft:
            self._catch_up(request, end)
        self._track_pages(request, end)

    def propose(self, batch: Sequence[Request], strategy: Strategy) -> dict[Request, Proposal]:
        if not self._draft.ready:
            return {}
        with self._timeline.span("target", WAIT) as notes:
            requests = self._eligible(batch, strategy)
            queries = [self._query(request, strategy) for request in requests]
            proposals = self._draft.draft(queries, strategy) if queries and self._draft.ready else None
            if not proposals:
                return {}
            hits = [proposal.hit for proposal in proposals]
            notes.update(hits=hits.count(True), misses=hits.count(False))
        return dict(zip(requests, proposals, strict=True))

    def commit(self, request: Request, strategy: Strategy, proposal: Proposal, path: Sequence[int]) -> None:
        progress = self._progress[request]
        progress.outcome = (strategy, path[-1]) if proposal.tokens and strategy.branches else None
        if proposal.tokens:
            # The draft's pages hold the trunk. SD never runs its last token; SSD's first pass does.
            written = trunk_length(proposal.parents) - (not strategy.branches)
            progress.computed = request.computed - sum(node > written for node in path)
        self._track_pages(request, request.computed)

    def release(self, request: Request) -> None:
        self._progress.pop(request, None)

    def load(self, backend: Backend) -> None:
        if self._worker:
            self._worker.await_ready()
        else:
            self._draft = LocalDraft(load_draft(self._spec, backend), self._spec, self._timeline)

    def configure(self, policy: Policy, tiles: Tiles) -> None:
        if (scratch := draft_sizes(policy, self._spec.capacity).scratch) > self._scratch:
            self._scratch = scratch
            self._filled_pages.clear()  # the draft replaces its KV pool with a larger one
        self._draft.configure(policy, tiles)

    def await_configured(self) -> None:
        self._draft.await_configured()

    def poll(self) -> None:
        if self._worker is None:
            return
        self._worker.poll()
        if self._restarts != self._worker.restarts:  # a new worker starts with no KV
            self._restarts = self._worker.restarts
            self._filled_pages.clear()
            for progress in self._progress.values():
                progress.computed, progress.draft_pages, progress.outcome = 0, 0, None

    def record(self, on: bool) -> list[Span]:
        return self._worker.record(on) if self._worker else []

    def status(self) -> ProposerStatus:
        if worker := self._worker:
            return ProposerStatus("ready" if worker.ready else "restarting", worker.restarts, worker.pid)
        return ProposerStatus("ready")

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def _catch_up(self, request: Request, end: int) -> int:
        """Prefills the draft by at most one chunk towards `end`, and returns the number of tokens."""
        progress = self._progress[request]
        start, end = progress.computed, min(end, progress.computed + self._chunk)
        if not self._draft.ready or len(request.tokens) >= self._context or end <= start:
            return 0
        self._draft.prefill(request.segment(start, end))
        progress.computed = end
        return end - start

    def _eligible(self, batch: Sequence[Request], strategy: Strategy) -> list[Request]:
        """Returns the requests that the draft can continue, after one chunk of catching up among them all."""
        eligible, allowance, most = [], self._chunk, query_tokens(strategy)
        for request in batch:
            length, progress = len(request.tokens), self._progress[request]
            if length + strategy.lookahead > self._context:
                continue
            if length - progress.computed > most:
                allowance -= self._catch_up(request, min(length - 1, progress.computed + allowance))
            if length - progress.computed <= most:
                eligible.append(request)
        return eligible

    def _query(self, request: Request, strategy: Strategy) -> Query:
        progress, tokens = self._progress[request], request.tokens
        accepted = progress.outcome[1] if progress.outcome and progress.outcome[0] == strategy else None
        by_ngram = accepted is not None and strategy.fallback == "ngram"
        return Query(
            request.id,
            request.segment(progress.computed, len(tokens)),
            accepted,
            wants_q=request.sampled and strategy.acceptance == "rejection",
            ngram=progress.ngrams.match(tokens).copy(tokens, strategy.lookahead) if by_ngram else (),
        )

    def _track_pages(self, request: Request, target_computed: int) -> None:
        """Records which full pages hold the draft's KV too, before the prefix cache can offer them."""
        progress, table = self._progress[request], request.block_table
        target_pages = target_computed // self._page_size
        draft_pages = min(target_pages, progress.computed // self._page_size)
        # A page that the target has just filled may still be listed for the text that it held before.
        self._filled_pages.difference_update(table[progress.target_pages : target_pages])
        self._filled_pages.update(table[progress.draft_pages : draft_pages])
        progress.target_pages, progress.draft_pages = target_pages, draft_pages
