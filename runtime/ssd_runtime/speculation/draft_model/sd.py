"""SD: draft K tokens now, while the target waits."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ssd_runtime.models.forward import Model
from ssd_runtime.policy import Strategy
from ssd_runtime.spec import Capacity
from ssd_runtime.speculation.draft_model.sampler import DraftSampler
from ssd_runtime.speculation.draft_model.wire import QUERY_TOKENS, Query
from ssd_runtime.speculation.proposer import Proposal
from ssd_runtime.steps.inputs import StepInputs
from ssd_runtime.steps.sizes import bucket, buckets
from ssd_runtime.timeline import TimelineRecorder


class ChainStep:
    """Drafts K tokens in K passes. The first pass runs the query's tokens, and each later one the newest."""

    def __init__(
        self, model: Model, sampler: DraftSampler, capacity: Capacity, length: int, requests: int
    ) -> None:
        self._model, self._sampler = model, sampler
        self.inputs = StepInputs(model.backend, capacity, requests, QUERY_TOKENS)
        self.drafted = model.backend.zeros((length, requests), torch.int32)
        self.replay = model.backend.capture(self._run)

    def _run(self) -> None:
        model, inputs = self._model, self.inputs
        states = inputs.last(model.forward(inputs.tokens, inputs.layout))
        for depth, tokens in enumerate(self.drafted):
            layout = replace(inputs.last_layout, offset=depth)
            if depth:
                states = model.forward(self.drafted[depth - 1], layout)
            self._sampler.sample(states, layout, inputs.settings, tokens)


class SdDrafter:
    def __init__(
        self, model: Model, strategy: Strategy, capacity: Capacity, batch: int, timeline: TimelineRecorder
    ):
        self._max_batch, self._timeline = capacity.max_batch, timeline
        sizes = buckets(batch, capacity.max_batch)
        self._sampler = DraftSampler(model, strategy, sizes[0])
        length = strategy.draft_length
        self._chains = {size: ChainStep(model, self._sampler, capacity, length, size) for size in sizes}

    def draft(self, queries: Sequence[Query]) -> list[Proposal]:
        """Drafts a chain for each query. A query that has an outcome is one that missed SSD's cache."""
        missed = any(query.accepted is not None for query in queries)
        with self._timeline.span("draft", "miss" if missed else "draft", requests=len(queries)):
            step = self._chains[bucket(len(queries), self._max_batch)]
            step.inputs.fill([query.segment for query in queries])
            step.replay()
            drafts = list(zip(*step.drafted.tolist(), strict=True))
        proposals = []
        for row, query in enumerate(queries):
            hit = None if query.accepted is None else False
            proposals.append(Proposal(drafts[row], hit, self._sampler.q(row) if query.wants_q else None))
        return proposals

    def look_ahead(self, queries: Sequence[Query], proposals: Sequence[Proposal]) -> None:
        """Does nothing: under SD the draft is idle while the target verifies."""
