"""The tree or confident chain that the draft would grow from each token of a trace, by `Forest`'s rules.

A trace has the draft's probabilities only along the true text. A node off that text borrows those of the
true token at its depth. So a chain's accepted count is exact, and its size past a rejection is an estimate,
as is all about a tree.
"""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from ssd_runtime.policy import MAX_DRAFT_LENGTH, MAX_FAN_OUT_BUDGET, Strategy
from ssd_runtime.speculation.forest import COST_UNIT, Integers, cost_limit, costs_of, most_children
from ssd_runtime.speculation.trimming import MISS_COST

Costs = NDArray[np.int16]
_ABSENT = 16_000  # stands for this cost and any above it, so that the sum of two fits 16 bits
_DEPTHS = 32  # a node's key is its cost times this, plus its depth: the earlier node wins a tie
_SAMPLED_ROUNDS, _OUTCOMES_PER_NODE = 32, 8


@dataclass(frozen=True)
class _Rule:
    nodes: int
    children: int
    limit: int


@dataclass(frozen=True)
class _Layer:
    """The proposals after some passes. Each array has a row for each first token."""

    keys: NDArray[np.int32]
    """Of the nodes that are kept, rising."""
    frontier: Costs
    """Of the nodes that the next pass runs, rising."""


class Growth:
    def __init__(self, logprobs: NDArray[np.float32], ranks: Integers, last: Integers) -> None:
        """`last` gives the last token of each token's output."""
        self.costs: Costs = np.minimum(costs_of(logprobs), _ABSENT).astype(np.int16)
        self._last, listed = last, self.costs.shape[1]
        own = self.costs[np.arange(len(ranks)), np.minimum(ranks, listed - 1)]
        ahead = np.arange(len(ranks))[:, None] + np.arange(MAX_DRAFT_LENGTH + 1)
        at = np.minimum(ahead, last[:, None])
        self.ranks = np.where(ahead == at, ranks[at], listed)
        """[first token, depth]: of the true tokens."""
        sums = np.where(self.ranks < listed, own[at], _ABSENT).cumsum(axis=1)
        self.path = np.pad(np.minimum(sums, _ABSENT), ((0, 0), (1, 0)))
        """[first token, count]: the cost of so many true tokens."""
        self.layer = lru_cache(4 * MAX_DRAFT_LENGTH)(self._layer)
        self._proposals = lru_cache(32)(lambda rule, depth: Proposals(self, rule, depth))

    def proposals(self, strategy: Strategy) -> "Proposals":
        limit = int(min(cost_limit(strategy.min_confidence), _ABSENT - 1))
        rule = _Rule(strategy.tree_nodes or MAX_DRAFT_LENGTH, most_children(strategy), limit)
        return self._proposals(rule, strategy.lookahead)

    def costs_after(self, starts: Integers, depths: NDArray[np.integer] | int) -> Costs:
        rows: Integers = np.minimum(starts + depths, self._last[starts])
        return self.costs[rows]

    def _layer(self, rule: _Rule, depth: int) -> _Layer:
        count = len(self.costs)
        if not depth:
            return _Layer(np.full((count, rule.nodes), _ABSENT * _DEPTHS, np.int32), self.costs[:, :1] * 0)
        above, costs = self.layer(rule, depth - 1), self.costs_after(np.arange(count), depth - 1)
        rivals: list[NDArray[np.integer]] = [above.keys]
        for rank in range(min(rule.children, costs.shape[1])):
            # A node comes after its likelier siblings, and after those of each likelier parent.
            totals = (above.frontier[:, : rule.nodes // (rank + 1)] + costs[:, rank, None]).astype(np.int32)
            rivals.append(totals * _DEPTHS + depth)
        keys = np.sort(np.concatenate(rivals, axis=1), axis=1)[:, : rule.nodes].astype(np.int32)
        own = keys[:, :-1]
        frontier = np.sort(np.where(own & (_DEPTHS - 1) == depth, own // _DEPTHS, _ABSENT), axis=1)
        frontier[frontier.min(axis=1, initial=_ABSENT) > rule.limit] = _ABSENT
        return _Layer(keys, frontier[:, : (frontier < _ABSENT).any(axis=0).sum()].astype(np.int16))


class Proposals:
    """What the draft proposes on the spot. Each array has a row for each first token."""

    def __init__(self, growth: Growth, rule: _Rule, depth: int) -> None:
        self._growth, self._depth, self._children = growth, depth, rule.children
        self._frontiers = [growth.layer(rule, each).frontier for each in range(depth)]
        self._keys = growth.layer(rule, depth).keys
        widths = np.array([(each < _ABSENT).sum(axis=1) for each in self._frontiers])
        held = (growth.ranks[:, :depth] < rule.children) & (widths.T > 0)
        held &= growth.path[:, 1 : depth + 1] * _DEPTHS + np.arange(1, depth + 1) <= self._keys[:, -1:]
        self.accepted: Integers = np.logical_and.accumulate(held, axis=1).sum(axis=1)
        self.size: Integers = (self._keys < _ABSENT * _DEPTHS).sum(axis=1)
        self.passes: Integers = (widths > 0).sum(axis=0)
        self.rows: Integers = widths.sum(axis=0)
        self.branch_work, self.trimmed = cache(self._branch_work), cache(self._trimmed)

    @cached_property
    def budget_needed(self) -> NDArray[np.float64]:
        """The true outcome's place among the proposal's outcomes, by likelihood."""
        growth, starts = self._growth, np.arange(len(self._keys))
        true = growth.path[starts, self.accepted + 1]
        costs, depths = self._nodes(starts)
        likelier = np.zeros(growth.costs.shape, np.uint8)  # children of any node, by their rank
        for room, depth in zip((true - costs.T).astype(np.int16), depths.T, strict=True):
            likelier += growth.costs_after(starts, depth) < room[:, None]
        drafted = (costs[:, 1:] < true[:, None]).sum(axis=1)  # a child that was drafted is no outcome
        return np.where(true < _ABSENT, 1.0 + likelier.sum(axis=1, dtype=int) - drafted, np.inf)

    def _branch_work(self, branches: int, most: int) -> tuple[float, Integers]:
        """Returns the mean rows of all passes over SSD's branches, and the limit that each later pass sets.

        A pass has `most` rows. A node gets one if its cost, with its outcome's, is within the limit. Both
        figures come from a sample of rounds.
        """
        starts = self._sample
        outcomes = self._outcomes[starts, :branches].astype(np.int64)
        followers = starts[(np.arange(len(starts))[:, None] + np.arange(outcomes.shape[1])) % len(starts)]
        rows, limits = float(branches), []
        for frontier in self._frontiers[1:]:
            nodes = frontier[followers]
            rows += np.minimum((nodes < _ABSENT).sum(axis=(1, 2)), most).mean()
            odds = (outcomes[:, :, None] + nodes).reshape(len(starts), -1)
            is_short = odds.shape[1] > most
            limits.append(np.median(np.partition(odds, most)[:, most]) if is_short else 2 * _ABSENT)
        return rows, np.array(limits, np.int64)

    def _trimmed(self, branches: int) -> tuple[Integers, float]:
        """Returns the accepted tokens of trees that SSD has trimmed, and the mean share of nodes that stay.

        `Forest` weighs a node's whole subtree. This looks only at its children.
        """
        starts, depths = np.arange(len(self._keys)), np.arange(1, self._depth + 1)
        left = self._is_left_to_cache(starts, self._growth.path[:, 1 : self._depth + 1], depths, branches)
        accepted = np.minimum(self.accepted, np.logical_and.accumulate(~left, axis=1).sum(axis=1))
        costs, depths = (each[:, 1:] for each in self._nodes(self._sample))
        left = self._is_left_to_cache(self._sample, costs, depths, branches)
        return accepted, float(1 - left.sum() / max(1, self.size[self._sample].sum()))

    def _is_left_to_cache(
        self, starts: Integers, costs: Integers, depths: Integers, branches: int
    ) -> NDArray[np.bool_]:
        """Tells which of these nodes, [first token, node], are worth more as a guess than in the tree."""
        outcomes, keys = self._outcomes[starts], self._keys[starts]
        displaced = _chances(outcomes[:, min(branches, outcomes.shape[1]) - 1, None])
        hit = MISS_COST * self._mean_tokens[starts, None]
        below = costs[..., None] + self._growth.costs_after(starts[:, None], depths)[..., : self._children]
        children, own = _chances(below), _chances(costs)
        is_drafted = below * _DEPTHS < keys[:, -1:, None]
        as_node = own + (is_drafted * children).sum(axis=2)
        as_node += hit * np.maximum(children - displaced[..., None], 0).sum(axis=2)
        may_go = (depths < self._depth) & (costs * _DEPTHS + depths != keys[:, :1])
        return np.asarray(may_go & (as_node < hit * (own - displaced)))

    @cached_property
    def _mean_tokens(self) -> NDArray[np.float32]:
        """What the draft expects of each round."""
        return np.asarray(1 + _chances(self._keys // _DEPTHS).sum(axis=1))

    @cached_property
    def _outcomes(self) -> Costs:
        """The costs of the likeliest outcomes, rising."""
        starts = np.arange(len(self._keys))
        costs, depths = (each[..., None].astype(np.int32) for each in self._nodes(starts))
        below = costs + self._growth.costs_after(starts[:, None], depths[..., 0])[..., :_OUTCOMES_PER_NODE]
        is_child = (depths < self._depth) & (np.arange(below.shape[2]) < self._children)
        below[is_child & (below * _DEPTHS + depths < self._keys[:, -1:, None])] = _ABSENT
        ordered = np.sort(below.reshape(len(starts), -1), axis=1)[:, :MAX_FAN_OUT_BUDGET]
        return np.minimum(ordered, _ABSENT).astype(np.int16)

    @property
    def _sample(self) -> Integers:
        return np.linspace(0, len(self._keys) - 1, _SAMPLED_ROUNDS).astype(np.int64)

    def _nodes(self, starts: Integers) -> tuple[Integers, Integers]:
        """Returns the costs and depths of the root and the nodes."""
        keys = np.pad(self._keys[starts, : self.size.max()], ((0, 0), (1, 0)))
        return np.divmod(keys, _DEPTHS)


def _chances(costs: NDArray[np.integer]) -> NDArray[np.float32]:
    return np.exp(costs.astype(np.float32) / -COST_UNIT)
