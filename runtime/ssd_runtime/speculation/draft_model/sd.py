"""The SD proposer: draft K tokens now, while the target waits."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ssd_runtime.models.forward import Model
from ssd_runtime.policy import Strategy
from ssd_runtime.spec import Capacity
from ssd_runtime.speculation.draft_model.sampler import DraftSampler
from ssd_runtime.speculation.proposer import Proposal, Query
from ssd_runtime.steps.buckets import bucket, buckets
from ssd_runtime.steps.inputs import StepInputs
from ssd_runtime.timeline import TimelineRecorder


class ChainStep:
    """K passes. The first is two tokens wide: after a round with no rejection, two are unread."""

    def __init__(
        self, model: Model, chooser: DraftSampler, capacity: Capacity, length: int, requests: int
    ) -> None:
        self._model, self._chooser = model, chooser
        self.inputs = StepInputs(model.backend, capacity, requests, 2)
        self.drafted = model.backend.zeros((length, requests), torch.int32)
        self.replay = model.backend.capture(self._run)

    def _run(self) -> None:
        model, inputs = self._model, self.inputs
        states = inputs.last(model.forward(inputs.tokens, inputs.layout))
        for depth, tokens in enumerate(self.drafted):
            rows = replace(inputs.last_layout, offset=depth)
            if depth:
                states = model.forward(self.drafted[depth - 1], rows)
            self._chooser.choose(states, rows, inputs.settings, tokens)


class SdProposer:
    def __init__(
        self, model: Model, strategy: Strategy, capacity: Capacity, batch: int, timeline: TimelineRecorder
    ):
        self._max_batch, self._timeline = capacity.max_batch, timeline
        sizes = buckets(batch, capacity.max_batch)
        self._chooser = DraftSampler(model, strategy, sizes[-1])
        self._chains = {
            size: ChainStep(model, self._chooser, capacity, strategy.draft_length, size)
            for size in reversed(sizes)
        }

    def propose(self, queries: Sequence[Query]) -> list[Proposal]:
        """A query that names an outcome comes here only after it has missed the speculation cache."""
        misses = sum(query.accepted is not None for query in queries)
        with self._timeline.span("draft", "miss" if misses else "draft", requests=len(queries)):
            step = self._chains[bucket(len(queries), self._max_batch)]
            step.inputs.fill([query.segment for query in queries])
            step.replay()
            drafts = list(zip(*step.drafted.tolist(), strict=True))
        return [
            Proposal(
                drafts[row],
                hit=None if query.accepted is None else False,
                q=self._chooser.q(row) if query.wants_q else None,
            )
            for row, query in enumerate(queries)
        ]

    def look_ahead(self, queries: Sequence[Query], proposals: Sequence[Proposal]) -> None:
        """Work to do while the target verifies: none."""
