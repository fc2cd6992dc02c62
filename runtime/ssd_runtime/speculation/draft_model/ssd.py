"""SSD: while the target verifies, draft the next round for each of its likely outcomes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch

from ssd_kernels.operands import Scratch
from ssd_runtime.policy import Strategy
from ssd_runtime.speculation.draft_model.growing import GrowingDrafter, GrownBranches
from ssd_runtime.speculation.draft_model.resources import DraftResources
from ssd_runtime.speculation.draft_model.sampler import DraftSampler, sampling_key
from ssd_runtime.speculation.draft_model.sd import SdDrafter
from ssd_runtime.speculation.draft_model.wire import Query, SpeculationCache
from ssd_runtime.speculation.proposer import Proposal
from ssd_runtime.steps.inputs import StepInputs
from ssd_runtime.steps.segment import Segment
from ssd_runtime.steps.sizes import bucket, buckets


class BranchStep:
    """The draft's whole round, as one captured step."""

    drafted: list[list[int]]
    """[depth][row], as of the latest `outcomes`."""

    def __init__(self, shared: DraftResources, strategy: Strategy, requests: int) -> None:
        model, capacity = shared.model, shared.capacity
        self._model, self._strategy = model, strategy
        self.sampler = DraftSampler(model, strategy, requests * strategy.branches, shared.branch_q)
        counts, ops = strategy.fan_out_counts, model.backend
        self._counts = None if counts is None else torch.tensor(counts, dtype=torch.int32, device=ops.device)
        self._result = ops.zeros((2 + strategy.draft_length, requests * strategy.branches), torch.int32)
        self._scratch = Scratch.consecutive(self._result[0], capacity.kv_slots, strategy.draft_length)
        self.inputs = StepInputs(ops, capacity, requests, strategy.draft_length + 1)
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
            self.sampler.sample(model.forward(token, layout), layout, inputs.settings, following)

    def outcomes(self, queries: Sequence[Query]) -> SpeculationCache:
        # 4. The speculation cache: request -> (tokens accepted, bonus) -> the row of its branch.
        forks, bonuses, *self.drafted = self._result.tolist()
        cache: SpeculationCache = {query.request: {} for query in queries}
        for row, (fork, bonus) in enumerate(zip(forks, bonuses, strict=True)):
            if fork >= 0:
                query = queries[row // self._strategy.branches]
                cache[query.request][fork - query.segment.end, bonus] = row
        return cache


def _branch_step(shared: DraftResources, strategy: Strategy, requests: int) -> BranchStep:
    length, tiles = strategy.draft_length, shared.model.tiling.pass_key
    fork = strategy.branches, strategy.fan_out_counts, strategy.sharpness
    passes = (tiles(rows, rows) for rows in (requests * (length + 1), requests * strategy.branches))
    key = BranchStep, requests, sampling_key(strategy), fork, *passes
    return shared.steps.get(key, length + 1, partial(BranchStep, shared, strategy, requests))


class ChainBranches:
    """Drafts K tokens for each likely outcome of the proposals that are being verified."""

    _latest: BranchStep

    def __init__(self, shared: DraftResources, strategy: Strategy, batch: int) -> None:
        self._length, self._max_batch = strategy.draft_length, shared.capacity.max_batch
        self._steps = {size: _branch_step(shared, strategy, size) for size in buckets(batch, self._max_batch)}

    def draft(self, queries: Sequence[Query], proposals: Sequence[Proposal]) -> SpeculationCache:
        self._latest = step = self._steps[bucket(len(queries), self._max_batch)]
        step.inputs.fill(list(map(self._verified_segment, queries, proposals)))
        step.replay()
        return step.outcomes(queries)

    def proposal(self, branch: int, query: Query) -> Proposal:
        q = self._latest.sampler.q(branch) if query.wants_q else None
        return Proposal([tokens[branch] for tokens in self._latest.drafted], hit=True, q=q)

    def _verified_segment(self, query: Query, proposal: Proposal) -> Segment:
        """Returns the bonus and the proposal, filled up to K because `fork` allows no partial padding."""
        bonus = query.segment.tokens[-1]
        filler = [bonus] * (self._length - len(proposal.tokens))
        return replace(query.segment, tokens=[bonus, *proposal.tokens, *filler], start=query.segment.end - 1)


class SsdDrafter:
    """Answers from the speculation cache, and hands the queries that miss it to SD."""

    def __init__(self, shared: DraftResources, strategy: Strategy, batch: int) -> None:
        self._timeline = shared.timeline
        self._branches = (GrownBranches if strategy.is_grown else ChainBranches)(shared, strategy, batch)
        self._fallback = (GrowingDrafter if strategy.is_grown else SdDrafter)(shared, strategy, batch)
        self._cache: SpeculationCache = {}

    def draft(self, queries: Sequence[Query]) -> list[Proposal]:
        answers = [self._look_up(query) for query in queries]
        missed = [query for query, answer in zip(queries, answers, strict=True) if answer is None]
        drafted = iter(self._fallback.draft(missed) if missed else ())
        return [answer or next(drafted) for answer in answers]

    def look_ahead(self, queries: Sequence[Query], proposals: Sequence[Proposal]) -> None:
        """Fills the speculation cache while the target verifies these proposals."""
        with self._timeline.span("draft", "branches", requests=len(queries)):
            self._cache = self._branches.draft(queries, proposals)

    def _look_up(self, query: Query) -> Proposal | None:
        """Returns a proposal that takes no draft pass: a cache hit, or else the n-gram fallback's."""
        if query.accepted is None:
            return None
        branches = self._cache.get(query.request, {})
        found = branches.get((query.accepted, query.segment.tokens[-1]))
        if query.imposed_hit is not None:
            found = next(iter(branches.values()), None) if query.imposed_hit else None
        if found is not None:
            return self._branches.proposal(found, query)
        if query.ngram:
            with self._timeline.span("draft", "miss", requests=1):
                return Proposal(query.ngram, hit=False)
        return None
