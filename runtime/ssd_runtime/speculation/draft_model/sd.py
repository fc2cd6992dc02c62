"""SD: draft K tokens now, while the target waits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from ssd_runtime.policy import Strategy
from ssd_runtime.speculation.draft_model.resources import DraftResources
from ssd_runtime.speculation.draft_model.sampler import DraftSampler, sampling_key
from ssd_runtime.speculation.draft_model.wire import Query
from ssd_runtime.speculation.proposer import Proposal
from ssd_runtime.steps.inputs import StepInputs
from ssd_runtime.steps.sizes import QUERY_TOKENS, bucket, buckets


class ChainStep:
    """Drafts K tokens in K passes. The first pass runs the query's tokens, and each later one the newest."""

    def __init__(self, shared: DraftResources, strategy: Strategy, requests: int) -> None:
        self._model = model = shared.model
        self.sampler = DraftSampler(model, strategy, requests, shared.chain_q)
        self.inputs = StepInputs(model.backend, shared.capacity, requests, QUERY_TOKENS)
        self.drafted = model.backend.zeros((strategy.draft_length, requests), torch.int32)
        self.replay = model.backend.capture(self._run)

    def _run(self) -> None:
        model, inputs = self._model, self.inputs
        states = inputs.last(model.forward(inputs.tokens, inputs.layout))
        for depth, tokens in enumerate(self.drafted):
            layout = replace(inputs.last_layout, offset=depth)
            if depth:
                states = model.forward(self.drafted[depth - 1], layout)
            self.sampler.sample(states, layout, inputs.settings, tokens)


def _chain_step(shared: DraftResources, strategy: Strategy, requests: int) -> ChainStep:
    length, tiles = strategy.draft_length, shared.model.tiling.pass_key
    first, later = tiles(requests * QUERY_TOKENS, requests), length > 1 and tiles(requests, requests)
    key = ChainStep, requests, sampling_key(strategy), first, later
    return shared.steps.get(key, length, partial(ChainStep, shared, strategy, requests))


class SdDrafter:
    def __init__(self, shared: DraftResources, strategy: Strategy, batch: int) -> None:
        self._max_batch, self._timeline = shared.capacity.max_batch, shared.timeline
        self._chains = {size: _chain_step(shared, strategy, size) for size in buckets(batch, self._max_batch)}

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
            proposals.append(Proposal(drafts[row], hit, step.sampler.q(row) if query.wants_q else None))
        return proposals

    def look_ahead(self, queries: Sequence[Query], proposals: Sequence[Proposal]) -> None:
        """Does nothing: under SD the draft is idle while the target verifies."""
