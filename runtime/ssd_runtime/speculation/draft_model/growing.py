"""Proposals that the draft's confidence shapes: trees, and chains that stop when it is unsure.

They grow one depth at a time. The host reads each pass's ranking, and chooses the next pass's rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
from torch import Tensor

from ssd_kernels.backend import MAX_TOP_TOKENS
from ssd_kernels.settings import Column
from ssd_runtime.policy import Strategy
from ssd_runtime.speculation.draft_model.ranking import Ranked, Ranking, RankingPass
from ssd_runtime.speculation.draft_model.resources import DraftResources
from ssd_runtime.speculation.draft_model.wire import Query, SpeculationCache
from ssd_runtime.speculation.forest import Forest, Frontier, Integers, likely_outcomes, most_children
from ssd_runtime.speculation.proposer import Proposal
from ssd_runtime.steps.copying import copy_rows
from ssd_runtime.steps.places import Places, child_places, in_pages, tree_places
from ssd_runtime.steps.segment import Segment
from ssd_runtime.steps.sizes import growing_width, query_tokens


@dataclass(frozen=True)
class Grown:
    forest: Forest
    q: Tensor
    q_rows: Sequence[int]
    """Under `rejection`, the row of `q` for each node that the draft ran."""
    passes: int

    def proposal(self, root: int, query: Query, hit: bool | None) -> Proposal:
        tokens, parents, ranked_by = self.forest.tree(root)
        q = [self.q[self.q_rows[each]] for each in ranked_by] if query.wants_q and tokens else None
        return Proposal(tokens, hit, q, parents)


class _Grower:
    def __init__(self, shared: DraftResources, strategy: Strategy, batch: int) -> None:
        self._shared, self._strategy = shared, strategy
        self._draws = strategy.acceptance == "rejection"
        ranking = Ranking(most_children(strategy), not self._draws, self._draws)
        self._rank = RankingPass(shared, strategy, ranking, batch, growing_width(strategy))
        self._first_slot = shared.capacity.kv_slots

    def _segments(self, queries: Sequence[Query], stream: int) -> list[Segment]:
        """Returns the queries' segments. Under `rejection`, each round and stream gets noise of its own."""
        if not self._draws:
            return [query.segment for query in queries]
        return [_reseeded(query.segment, 2 * query.segment.end + stream) for query in queries]

    def _run(
        self, segments: Sequence[Segment], requests: Integers, tokens: Integers, places: Places
    ) -> Ranked:
        """Ranks the tokens after these nodes. `requests` indexes `segments`, and rises."""
        bounds = pairwise(requests.searchsorted(np.arange(len(segments) + 1)).tolist())
        return self._rank(
            [
                Segment(tokens[first:end].tolist(), 0, each.block_table, each.settings, places[first:end])
                for each, (first, end) in zip(segments, bounds, strict=True)
                if first < end
            ]
        )

    def _grow(
        self,
        forest: Forest,
        segments: Sequence[Segment],
        ranked: Ranked,
        places: Places,
        slot: int,
        q: Tensor,
    ) -> Grown:
        """Grows the forest from its roots' ranking and places, with scratch slots from `slot` on."""
        q_rows: list[int] = []
        passes = kept = 0
        while True:
            passes += 1
            if self._draws:
                copy_rows(q[kept : kept + len(ranked.q)], ranked.q)
                q_rows += [kept + row for row in ranked.rows]
                kept += len(ranked.q)
            frontier = forest.extend(ranked.tokens, ranked.costs)
            if not len(frontier.tokens):
                return Grown(forest, q, q_rows, passes)
            places = self._place(frontier, places[frontier.parents], slot)
            ranked = self._run(segments, frontier.requests, frontier.tokens, places)
            slot += len(places)

    def _place(self, frontier: Frontier, parents: Places, slot: int) -> Places:
        return child_places(parents, slot)


class GrowingDrafter(_Grower):
    """SD: grows each request's proposal now, while the target waits."""

    def draft(self, queries: Sequence[Query]) -> list[Proposal]:
        """Grows a proposal for each query. A query that has an outcome is one that missed SSD's cache."""
        missed = any(query.accepted is not None for query in queries)
        with self._shared.timeline.span(
            "draft", "miss" if missed else "draft", requests=len(queries)
        ) as notes:
            segments, requests = self._segments(queries, 0), np.arange(len(queries))
            ranked, last = self._rank(segments), np.cumsum([len(each.tokens) for each in segments]) - 1
            ranked = Ranked(
                ranked.tokens[last], ranked.costs[last], ranked.q, [ranked.rows[at] for at in last]
            )
            places = np.concatenate([in_pages(each.end - 1, 1) for each in segments])
            forest = Forest(self._strategy, requests, np.zeros_like(requests), self._strategy.most_drafted)
            grown = self._grow(forest, segments, ranked, places, self._first_slot, self._shared.chain_q)
            notes.update(passes=grown.passes)
        hits = [None if query.accepted is None else False for query in queries]
        return list(map(grown.proposal, range(len(queries)), queries, hits))

    def look_ahead(self, queries: Sequence[Query], proposals: Sequence[Proposal]) -> None:
        """Does nothing: under SD the draft is idle while the target verifies."""

    def _place(self, frontier: Frontier, parents: Places, slot: int) -> Places:
        return child_places(parents, slot, frontier.on_trunk)  # if the trunk is accepted, its KV is in place


class GrownBranches(_Grower):
    """SSD: grows a proposal for each likely outcome of the proposals that are being verified."""

    _grown: Grown

    def __init__(self, shared: DraftResources, strategy: Strategy, batch: int) -> None:
        ranking, width = Ranking(MAX_TOP_TOKENS, strategy.acceptance == "coupled"), query_tokens(strategy)
        self._rank_proposals = RankingPass(shared, strategy, ranking, batch, width + strategy.most_drafted)
        super().__init__(shared, strategy, batch)

    def draft(self, queries: Sequence[Query], proposals: Sequence[Proposal]) -> SpeculationCache:
        strategy, segments, slot = self._strategy, self._segments(queries, 1), self._first_slot

        # 1. One pass over each proposal writes its KV, and ranks the tokens after its root and every node.
        trees, places = [], []
        for segment, proposal in zip(segments, proposals, strict=True):
            places.append(tree_places(segment.start, len(segment.tokens), proposal.parents, slot))
            trees.append(replace(segment, tokens=[*segment.tokens, *proposal.tokens], places=places[-1]))
            slot += len(proposal.tokens)
        ranked, ends = self._rank_proposals(trees), accumulate(len(each.tokens) for each in trees)

        # 2. Guess the outcomes: the node where the target will stop, and the bonus token that it will add.
        guesses = []
        for index, (proposal, end) in enumerate(zip(proposals, ends, strict=True)):
            own = slice(end - len(proposal.tokens) - 1, end)
            choices = ranked.tokens[own], ranked.costs[own]
            nodes, bonuses, costs = likely_outcomes(strategy, proposal.tokens, proposal.parents, *choices)
            guesses.append(np.stack([np.full_like(nodes, index), nodes, bonuses, costs, own.start + nodes]))
        requests, nodes, bonuses, costs, rows = np.concatenate(guesses, axis=1)

        # 3. Grow all their proposals together. Each pass's rows go to the likeliest paths.
        if len(requests):
            roots = child_places(np.concatenate(places)[rows], slot)
            forest, q = Forest(strategy, requests, costs, strategy.branch_rows), self._shared.branch_q
            ranked = self._run(segments, requests, bonuses, roots)
            self._grown = self._grow(forest, segments, ranked, roots, slot + len(roots), q)

        # 4. The speculation cache: request -> (last accepted node, bonus) -> its tree.
        cache: SpeculationCache = {query.request: {} for query in queries}
        for root, (request, node, bonus) in enumerate(np.stack([requests, nodes, bonuses], 1).tolist()):
            cache[queries[request].request][node, bonus] = root
        return cache

    def proposal(self, branch: int, query: Query) -> Proposal:
        return self._grown.proposal(branch, query, hit=True)


def _reseeded(segment: Segment, salt: int) -> Segment:
    words = np.frombuffer(segment.settings, np.uint32).copy()
    words[Column.SEED_HIGH] ^= salt * 0x9E3779B9 % 2**32
    return replace(segment, settings=words.tobytes())
