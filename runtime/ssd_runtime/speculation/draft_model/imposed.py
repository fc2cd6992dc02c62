"""The draft model's proposer under imposed acceptance. Every pass runs; only the decisions are drawn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ssd_kernels.settings import Column
from ssd_runtime.placement import Binding
from ssd_runtime.policy import Strategy
from ssd_runtime.requests.request import Request
from ssd_runtime.spec import EngineSpec, Options
from ssd_runtime.speculation.draft_model.proposer import DraftModelProposer
from ssd_runtime.speculation.draft_model.wire import Query
from ssd_runtime.speculation.imposed import Draws, hit_rate
from ssd_runtime.speculation.proposer import Proposal
from ssd_runtime.timeline import TimelineRecorder


@dataclass(frozen=True, slots=True)
class _ImposedProposal(Proposal):
    accepted: int = 0

    def accepted_path(self, chosen: Sequence[int]) -> list[int]:
        return list(range(self.accepted + 1))


class ImposedProposer(DraftModelProposer):
    """Keeps drafted tokens by seeded draws, whatever the target chose. So the output is not the target's."""

    def __init__(
        self,
        spec: EngineSpec,
        binding: Binding,
        options: Options,
        timeline: TimelineRecorder,
        acceptance: float,
    ) -> None:
        super().__init__(spec, binding, options, timeline)
        self._acceptance = acceptance
        self._draws: dict[Request, Draws] = {}

    def prefill(self, request: Request, end: int, strategy: Strategy) -> None:
        if request not in self._draws:
            words = np.frombuffer(request.settings, np.uint32).tolist()
            seed = words[Column.SEED_HIGH] << 32 | words[Column.SEED_LOW]
            self._draws[request] = Draws(request.tokens[: words[Column.PROMPT_LENGTH]], seed)
        super().prefill(request, end, strategy)

    def propose(self, batch: Sequence[Request], strategy: Strategy) -> dict[Request, Proposal]:
        return {
            request: _ImposedProposal(each.tokens, each.hit, each.q, accepted=self._accepted(request, each))
            for request, each in super().propose(batch, strategy).items()
        }

    def release(self, request: Request) -> None:
        self._draws.pop(request, None)
        super().release(request)

    def _accepted(self, request: Request, proposal: Proposal) -> int:
        draw, first, length = self._draws[request].for_token, len(request.tokens), len(proposal.tokens)
        return next((depth for depth in range(length) if draw(first + depth) >= self._acceptance), length)

    def _query(self, request: Request, strategy: Strategy) -> Query:
        query = super()._query(request, strategy)
        if query.accepted is None:
            return query
        draw = self._draws[request].for_hit(len(request.tokens) - 1)
        return replace(query, imposed_hit=draw < hit_rate(strategy.branches))
