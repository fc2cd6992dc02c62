"""The proposer that uses a draft model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ssd_kernels.backend import Backend
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.outputs import DraftState
from ssd_runtime.placement import Binding
from ssd_runtime.policy import Strategy
from ssd_runtime.requests.request import Request
from ssd_runtime.spec import EngineSpec, Options
from ssd_runtime.speculation.draft_model.client import RemoteDraft
from ssd_runtime.speculation.draft_model.progress import DraftProgress
from ssd_runtime.speculation.draft_model.runner import LocalDraft, draft_source, load_draft
from ssd_runtime.speculation.draft_model.wire import Query
from ssd_runtime.speculation.matching import LONGEST_NGRAM, Matcher
from ssd_runtime.speculation.proposer import Proposal, Proposer, ProposerStatus
from ssd_runtime.steps.places import trunk_length
from ssd_runtime.steps.sizes import draft_sizes
from ssd_runtime.timeline import WAIT, Span, TimelineRecorder


@dataclass(slots=True)
class _State:
    outcome: tuple[Strategy, int] | None = None
    """The latest round's strategy and last accepted node, if SSD drafted branches for that round."""
    ngrams: Matcher = field(default_factory=lambda: Matcher(LONGEST_NGRAM))


class DraftModelProposer(Proposer):
    _draft: LocalDraft | RemoteDraft

    def __init__(self, spec: EngineSpec, binding: Binding, options: Options, timeline: TimelineRecorder):
        self._spec, self._timeline = spec, timeline
        context, is_worker = read_config(draft_source(spec)).context, spec.placement.draft_is_worker
        self._progress = DraftProgress(spec.capacity, context, is_worker, self._prefill)
        self._states: dict[Request, _State] = {}
        self._sent = self._awaited = 0  # tokens of prompts; a worker's are awaited with its next proposals
        self._restarts, self._scratch = 0, draft_sizes(spec.policy, spec.capacity).scratch
        self._worker: RemoteDraft | None = None
        if is_worker and binding.draft:
            self._draft = self._worker = RemoteDraft(spec, binding.draft, options)

    def prefill(self, request: Request, end: int, strategy: Strategy) -> None:
        self._states.setdefault(request, _State())
        self._progress.follow(request, end, strategy)

    def propose(self, batch: Sequence[Request], strategy: Strategy) -> dict[Request, Proposal]:
        if not self._draft.ready:
            return {}
        with self._timeline.span("target", WAIT) as notes:
            requests = self._progress.eligible(batch, strategy)
            queries = [self._query(request, strategy) for request in requests]
            proposals = self._draft.draft(queries, strategy) if queries and self._draft.ready else None
            self._awaited = self._sent
            if not proposals:
                return {}
            hits = [proposal.hit for proposal in proposals]
            notes.update(hits=hits.count(True), misses=hits.count(False))
        return dict(zip(requests, proposals, strict=True))

    def commit(self, request: Request, strategy: Strategy, proposal: Proposal, path: Sequence[int]) -> None:
        drafted = bool(proposal.tokens) and not proposal.copied
        self._states[request].outcome = (strategy, path[-1]) if drafted and strategy.branches else None
        # The draft's pages hold the trunk. SD never runs its last token; SSD's first pass does.
        written = trunk_length(proposal.parents) - (not strategy.branches)
        self._progress.commit(request, sum(node > written for node in path) if drafted else None)
        if proposal.copied and strategy.uses_draft:
            self._progress.keep_near(request, strategy)

    def release(self, request: Request) -> None:
        self._states.pop(request, None)
        self._progress.release(request)

    def load(self, backend: Backend) -> None:
        if self._worker:
            self._worker.await_ready()
        else:
            self._draft = LocalDraft(load_draft(self._spec, backend), self._spec, self._timeline)

    def configure(self, spec: EngineSpec) -> None:
        self._progress.capacity = spec.capacity
        if (scratch := draft_sizes(spec.policy, self._spec.capacity).scratch) > self._scratch:
            self._scratch = scratch
            self._progress.lose_kv()  # the draft replaces its KV pool with a larger one
        self._draft.configure(spec.policy, spec.tiles)

    def await_configured(self) -> None:
        self._draft.await_configured()

    def poll(self) -> None:
        if self._worker is None:
            return
        self._worker.poll()
        if self._restarts != self._worker.restarts:  # a new worker starts with no KV
            self._restarts = self._worker.restarts
            self._progress.lose_kv()
            for state in self._states.values():
                state.outcome = None

    def record(self, on: bool) -> list[Span]:
        return self._worker.record(on) if self._worker else []

    def status(self) -> ProposerStatus:
        if worker := self._worker:
            state: DraftState = "ready" if worker.ready else "restarting"
            return ProposerStatus(state, worker.restarts, worker.pid, self._awaited)
        return ProposerStatus("ready", prefill_tokens=self._sent)

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def _prefill(self, request: Request, start: int, end: int) -> bool:
        if not self._draft.ready:
            return False
        self._draft.prefill(request.segment(start, end))
        self._sent += max(0, min(end, len(request.tokens) - request.output.length) - start)
        return True

    def _query(self, request: Request, strategy: Strategy) -> Query:
        state, tokens = self._states[request], request.tokens
        accepted = state.outcome[1] if state.outcome and state.outcome[0] == strategy else None
        by_ngram = accepted is not None and strategy.fallback == "ngram"
        return Query(
            request.id,
            request.segment(self._progress.computed(request), len(tokens)),
            accepted,
            wants_q=request.sampled and strategy.acceptance == "rejection",
            ngram=state.ngrams.match(tokens).copy(tokens, strategy.lookahead) if by_ngram else (),
        )
