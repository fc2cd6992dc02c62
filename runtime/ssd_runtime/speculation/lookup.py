"""The proposer that copies from a request's own text, in front of one that drafts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ssd_kernels.backend import Backend
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.requests.request import Request
from ssd_runtime.spec import Capacity, Tiles
from ssd_runtime.speculation.matching import DraftRecord, Matcher, copy_length
from ssd_runtime.speculation.proposer import NOTHING, Proposal, Proposer, ProposerStatus
from ssd_runtime.steps.sizes import draft_chunk
from ssd_runtime.timeline import Span, TimelineRecorder


@dataclass(slots=True)
class _State:
    matcher: Matcher = field(default_factory=Matcher)
    record: DraftRecord = field(default_factory=DraftRecord)
    copied: int = 0
    """Tokens that the draft has not seen, since lookup's rounds gave them."""


class LookupProposer(Proposer):
    """Copies where the strategy says so, and leaves the other requests to `draft`.

    It chooses before the draft runs. That saves the draft's passes, and keeps `rejection` exact: a choice
    that looked at the drawn tokens would bias them.
    """

    def __init__(self, draft: Proposer, capacity: Capacity, timeline: TimelineRecorder) -> None:
        self._draft, self._chunk, self._timeline = draft, draft_chunk(capacity), timeline
        self._states: dict[Request, _State] = {}

    def prefill(self, request: Request, end: int, strategy: Strategy) -> None:
        self._states.setdefault(request, _State())
        self._draft.prefill(request, end, strategy)

    def propose(self, batch: Sequence[Request], strategy: Strategy) -> dict[Request, Proposal]:
        if strategy.proposer == "model":
            return self._draft.propose(batch, strategy)
        copies, to_draft = {}, []
        with self._timeline.span("target", "lookup", requests=len(batch)) as notes:
            for request in batch:
                state = self._states[request]
                match = state.matcher.match(request.tokens)
                if count := copy_length(match.length, strategy.lookahead, strategy.min_confidence):
                    copies[request] = Proposal(match.copy(request.tokens, count), copied=True)
                if strategy.uses_draft and not state.record.loses_to(match.length):
                    to_draft.append(request)
            notes.update(matches=len(copies))
        # A request that the draft cannot serve, as while its worker restarts, still gets its copy.
        return copies | self._draft.propose(to_draft, strategy) if to_draft else copies

    def commit(self, request: Request, strategy: Strategy, proposal: Proposal, path: Sequence[int]) -> None:
        state = self._states[request]
        self._draft.commit(request, strategy, NOTHING if proposal.copied else proposal, path)
        if not proposal.copied:
            state.record.add(len(path) - 1, proposal.goes_on_after(path[-1]))
            state.copied = 0
            return
        state.copied += len(path)
        if state.copied + strategy.lookahead >= self._chunk:  # so one chunk always brings the draft level
            self._draft.prefill(request, request.computed, strategy)
            state.copied = 0

    def release(self, request: Request) -> None:
        self._states.pop(request, None)
        self._draft.release(request)

    def load(self, backend: Backend) -> None:
        self._draft.load(backend)

    def configure(self, policy: Policy, tiles: Tiles) -> None:
        self._draft.configure(policy, tiles)

    def await_configured(self) -> None:
        self._draft.await_configured()

    def poll(self) -> None:
        self._draft.poll()

    def record(self, on: bool) -> list[Span]:
        return self._draft.record(on)

    def status(self) -> ProposerStatus:
        return self._draft.status()

    def close(self) -> None:
        self._draft.close()
