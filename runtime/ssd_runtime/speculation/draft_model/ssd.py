"""SSD: while the target verifies, draft the next round for each of its likely outcomes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch

from ssd_kernels.operands import Scratch
from ssd_runtime.models.forward import Model
from ssd_runtime.policy import Strategy
from ssd_runtime.spec import Capacity
from ssd_runtime.speculation.draft_model.sampler import DraftSampler
from ssd_runtime.speculation.draft_model.sd import SdDrafter
from ssd_runtime.speculation.draft_model.wire import Query
from ssd_runtime.speculation.proposer import Proposal
from ssd_runtime.steps.inputs import StepInputs
from ssd_runtime.steps.segment import Segment
from ssd_runtime.steps.sizes import bucket, buckets
from ssd_runtime.timeline import TimelineRecorder

SpeculationCache = dict[tuple[int, int, int], tuple[int, Sequence[int]]]


class BranchStep:
    """The draft's whole round, as one captured step."""

    def __init__(
        self, model: Model, sampler: DraftSampler, capacity: Capacity, strategy: Strategy, requests: int
    ):
        self._model, self._sampler, self._strategy = model, sampler, strategy
        self._scratch = Scratch(capacity.kv_pages * capacity.page_size, strategy.draft_length)
        counts, ops = strategy.fan_out_counts, model.backend
        self._counts = None if counts is None else torch.tensor(counts, dtype=torch.int32, device=ops.device)
        self.inputs = StepInputs(ops, capacity, requests, strategy.draft_length + 1)
        self._result = ops.zeros((2 + strategy.draft_length, requests * strategy.branches), torch.int32)
        self.replay = ops.capture(self._run)

    def _run(self) -> None:
        model, ops, inputs, strategy = self._model, self._model.backend, self.inputs, self._strategy
        forks, bonus, *drafted = self._result  # each is [requests * budget]

        # 1. One pass over [previous bonus, the K tokens] writes their KV and scores the token after each.
        logits = model.logits(model.forward(inputs.tokens, inputs.layout))
        scores = model.scores(logits, inputs.layout, inputs.settings)
        if strategy.acceptance == "coupled":  # add the very noise that the target will use
            ops.sample(scores, inputs.layout, inputs.settings, inputs.drafted)

        # 2. Guess the outcomes: where the target will stop, and the bonus token that it will add there.
        ops.fork(scores, inputs.layout, inputs.tokens, self._counts, strategy.sharpness, bonus, forks)

        # 3. K passes decode all branches together. Each sees the pages before its fork, then its scratch.
        branches = replace(inputs.layout, width=strategy.branches, positions=forks, scratch=self._scratch)
        for depth, (token, following) in enumerate(pairwise([bonus, *drafted])):
            layout = replace(branches, offset=depth)
            self._sampler.sample(model.forward(token, layout), layout, inputs.settings, following)

    def outcomes(self, queries: Sequence[Query]) -> SpeculationCache:
        # 4. The speculation cache: (request, tokens accepted, bonus) -> the branch's row and its K tokens.
        cache: SpeculationCache = {}
        for row, (fork, bonus, *tokens) in enumerate(zip(*self._result.tolist(), strict=True)):
            if fork >= 0:
                query = queries[row // self._strategy.branches]
                cache[query.request, fork - query.segment.end, bonus] = row, tokens
        return cache


class SsdDrafter:
    """Answers from the speculation cache, and hands the queries that miss it to SD."""

    def __init__(
        self, model: Model, strategy: Strategy, capacity: Capacity, batch: int, timeline: TimelineRecorder
    ):
        self._length, self._max_batch, self._timeline = strategy.draft_length, capacity.max_batch, timeline
        sizes = buckets(batch, capacity.max_batch)
        self._sampler = DraftSampler(model, strategy, sizes[0] * strategy.branches)
        self._steps = {size: BranchStep(model, self._sampler, capacity, strategy, size) for size in sizes}
        self._fallback = SdDrafter(model, strategy, capacity, batch, timeline)
        self._cache: SpeculationCache = {}

    def draft(self, queries: Sequence[Query]) -> list[Proposal]:
        answers = [self._look_up(query) for query in queries]
        missed = [query for query, answer in zip(queries, answers, strict=True) if answer is None]
        drafted = iter(self._fallback.draft(missed) if missed else ())
        return [answer or next(drafted) for answer in answers]

    def look_ahead(self, queries: Sequence[Query], proposals: Sequence[Proposal]) -> None:
        """Fills the speculation cache while the target verifies these proposals."""
        with self._timeline.span("draft", "branches", requests=len(queries)):
            step = self._steps[bucket(len(queries), self._max_batch)]
            step.inputs.fill(list(map(self._verified_segment, queries, proposals)))
            step.replay()
            self._cache = step.outcomes(queries)

    def _verified_segment(self, query: Query, proposal: Proposal) -> Segment:
        """Returns the bonus and the proposal, filled up to K because `fork` allows no partial padding."""
        bonus = query.segment.tokens[-1]
        filler = [bonus] * (self._length - len(proposal.tokens))
        return replace(query.segment, tokens=[bonus, *proposal.tokens, *filler], start=query.segment.end - 1)

    def _look_up(self, query: Query) -> Proposal | None:
        """Returns a proposal that takes no draft pass: a cache hit, or else the n-gram fallback's."""
        if query.accepted is None:
            return None
        if found := self._cache.get((query.request, query.accepted, query.segment.tokens[-1])):
            row, tokens = found
            return Proposal(tokens, hit=True, q=self._sampler.q(row) if query.wants_q else None)
        if query.ngram:
            with self._timeline.span("draft", "miss", requests=1):
                return Proposal(query.ngram, hit=False)
        return None
