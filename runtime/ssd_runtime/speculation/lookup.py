"""The proposer that copies from a request's own text and its prediction, in front of one that drafts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ssd_runtime.policy import Strategy
from ssd_runtime.requests.request import Request
from ssd_runtime.speculation.matching import LONGEST_MATCH, DraftRecord, Matcher, copy_length
from ssd_runtime.speculation.proposer import Proposal, Proposer, WrappingProposer
from ssd_runtime.timeline import TimelineRecorder


@dataclass(slots=True)
class _State:
    matcher: Matcher = field(default_factory=Matcher)
    record: DraftRecord = field(default_factory=DraftRecord)


class LookupProposer(WrappingProposer):
    """Copies where the strategy says so or there is a prediction, and leaves the other requests to `draft`.

    It chooses before the draft runs. That saves the draft's passes, and keeps `rejection` exact: a choice
    that looked at the drawn tokens would bias them.
    """

    def __init__(self, draft: Proposer, timeline: TimelineRecorder) -> None:
        super().__init__(draft)
        self._timeline = timeline
        self._states: dict[Request, _State] = {}

    def prefill(self, request: Request, end: int, strategy: Strategy) -> None:
        self._states.setdefault(request, _State())
        self._inner.prefill(request, end, strategy)

    def propose(self, batch: Sequence[Request], strategy: Strategy) -> dict[Request, Proposal]:
        looks_up = strategy.proposer != "model"
        if not looks_up and not any(request.prediction for request in batch):
            return self._inner.propose(batch, strategy)
        copies, to_draft = {}, []
        with self._timeline.span("target", "lookup", requests=len(batch)) as notes:
            for request in batch:
                if not looks_up and not request.prediction:
                    to_draft.append(request)
                    continue
                state, text = self._states[request], _searched(request)
                match = state.matcher.match(text)
                if count := copy_length(match.length, strategy.lookahead, strategy.min_confidence):
                    copies[request] = Proposal(match.copy(text, count), copied=True)
                if strategy.uses_draft and not state.record.loses_to(match.length):
                    to_draft.append(request)
            notes.update(matches=len(copies))
        # A request that the draft cannot serve, as while its worker restarts, still gets its copy.
        return copies | self._inner.propose(to_draft, strategy) if to_draft else copies

    def commit(self, request: Request, strategy: Strategy, proposal: Proposal, path: Sequence[int]) -> None:
        self._inner.commit(request, strategy, proposal, path)
        if not proposal.copied:
            self._states[request].record.add(len(path) - 1, proposal.goes_on_after(path[-1]))

    def release(self, request: Request) -> None:
        self._states.pop(request, None)
        self._inner.release(request)


def _searched(request: Request) -> Sequence[int]:
    """Returns the text to copy from. A prediction follows the prompt's end, so the output matches at once."""
    if not request.prediction:
        return request.tokens
    prompt = len(request.tokens) - request.output.length
    return [*request.tokens[max(0, prompt - LONGEST_MATCH) : prompt], *request.prediction, *request.tokens]
