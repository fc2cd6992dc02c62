"""The SSD proposer: while the target verifies, draft the next round for each of its likely outcomes."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ssd_kernels.operands import BatchLayout, Scratch
from ssd_runtime.models.forward import Model
from ssd_runtime.policy import Strategy
from ssd_runtime.spec import Capacity
from ssd_runtime.speculation.draft_model.sampler import DraftSampler
from ssd_runtime.speculation.draft_model.sd import SdProposer
from ssd_runtime.speculation.proposer import Proposal, Query
from ssd_runtime.steps.buckets import bucket, buckets
from ssd_runtime.steps.inputs import StepInputs
from ssd_runtime.timeline import TimelineRecorder


class BranchStep:
    """The draft's whole round, as one captured step."""

    def __init__(
        self, model: Model, chooser: DraftSampler, capacity: Capacity, strategy: Strategy, requests: int
    ):
        self._model, self._chooser, self._strategy = model, chooser, strategy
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
        for depth, (token, following) in enumerate(zip([bonus, *drafted], drafted, strict=False)):
            rows = BatchLayout(
                strategy.branches,
                forks,
                inputs.layout.block_tables,
                inputs.layout.page_size,
                depth,
                self._scratch,
            )
            self._chooser.choose(model.forward(token, rows), rows, inputs.settings, following)

    def outcomes(self, queries: Sequence[Query]) -> dict[tuple[int, int, int], tuple[int, Sequence[int]]]:
        # 4. The speculation cache: (request, tokens accepted, bonus) -> the branch's row and its K tokens.
        cache: dict[tuple[int, int, int], tuple[int, Sequence[int]]] = {}
        for row, (fork, bonus, *tokens) in enumerate(zip(*self._result.tolist(), strict=True)):
            if fork >= 0:
                query = queries[row // self._strategy.branches]
                cache[query.request, fork - query.segment.end, bonus] = row, tokens
        return cache


class SsdProposer(SdProposer):
    def __init__(
        self, model: Model, strategy: Strategy, capacity: Capacity, batch: int, timeline: TimelineRecorder
    ):
        sizes = buckets(batch, capacity.max_batch)
        self._branch_chooser = DraftSampler(model, strategy, sizes[-1] * strategy.branches)
        self._branches = {
            size: BranchStep(model, self._branch_chooser, capacity, strategy, size)
            for size in reversed(sizes)
        }
        self._cache: dict[tuple[int, int, int], tuple[int, Sequence[int]]] = {}
        super().__init__(model, strategy, capacity, batch, timeline)

    def propose(self, queries: Sequence[Query]) -> list[Proposal]:
        instant = [self._answer_at_once(query) for query in queries]
        missed = [query for query, answer in zip(queries, instant, strict=True) if answer is None]
        drafted = iter(super().propose(missed) if missed else ())
        return [answer or next(drafted) for answer in instant]

    def look_ahead(self, queries: Sequence[Query], proposals: Sequence[Proposal]) -> None:
        with self._timeline.span("draft", "branches", requests=len(queries)):
            step = self._branches[bucket(len(queries), self._max_batch)]
            sent = [
                replace(
                    query.segment,
                    tokens=[query.segment.tokens[-1], *answer.tokens],
                    start=query.segment.end - 1,
                )
                for query, answer in zip(queries, proposals, strict=True)
            ]
            step.inputs.fill(sent)
            step.replay()
            self._cache = step.outcomes(queries)

    def _answer_at_once(self, query: Query) -> Proposal | None:
        if query.accepted is None:
            return None
        if found := self._cache.get((query.request, query.accepted, query.segment.tokens[-1])):
            row, tokens = found
            return Proposal(tokens, hit=True, q=self._branch_chooser.q(row) if query.wants_q else None)
        if query.ngram:
            with self._timeline.span("draft", "miss", requests=1):
                return Proposal(query.ngram, hit=False)
        return None
