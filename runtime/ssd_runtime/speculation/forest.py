"""Grows trees of drafted tokens, likeliest paths first. It counts integers, and runs no model.

A path's cost is minus its log-probability, in thousandths. Whole costs add up alike in any order, so the
search's replay stops a chain exactly where the engine does.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ssd_runtime.policy import Strategy
from ssd_runtime.speculation.trimming import worth_verifying

Integers = NDArray[np.int64]
COST_UNIT = 1000
IMPOSSIBLE = 60 * COST_UNIT
"""The cost of a token that the draft's filters dropped."""
_MOST_CHILDREN = 8
_COST_BITS = 22  # enough for a path of impossible tokens through two trees


def costs_of(logprobs: ArrayLike) -> Integers:
    """Returns the tokens' costs. A NaN counts as impossible, and none is negative."""
    costs = np.fmin(-COST_UNIT * np.asarray(logprobs, np.float64), IMPOSSIBLE)
    return np.rint(np.maximum(costs, 0)).astype(np.int64)


def cost_limit(min_confidence: float) -> float:
    """Returns the cost above which a path's probability has fallen below `min_confidence`."""
    return -COST_UNIT * math.log(min_confidence) if min_confidence else math.inf


def most_children(strategy: Strategy) -> int:
    """Returns the most children that a node may have."""
    return min(strategy.tree_nodes, _MOST_CHILDREN) if strategy.is_tree else 1


def ranks_within(groups: Integers, costs: Integers) -> Integers:
    """Returns each entry's place in its group by cost, from 0. The earlier entry wins a tie."""
    indices, bits, sizes = np.arange(len(groups)), len(groups).bit_length(), np.bincount(groups)
    keys = np.sort((groups << _COST_BITS | costs) << bits | indices)  # several times as fast as lexsort
    ranks = np.empty_like(indices)
    ranks[keys & (2**bits - 1)] = indices - (sizes.cumsum() - sizes).repeat(sizes)
    return ranks


class Tree(NamedTuple):
    """A root's descendants, with the trunk first: the path of the draft's own choices."""

    tokens: list[int]
    parents: list[int]
    """0 is the root, and n the token at index n - 1."""
    ranked_by: list[int]
    """The row that ranked each token, counted over all the calls of `extend`."""


_TREE, _PARENT, _TOKEN, _COST, _ON_TRUNK, _RANKED_BY = range(6)


class Forest:
    """One tree for each root. Each keeps its `most_drafted` likeliest nodes.

    The caller runs the draft on the frontier, one depth at a time, and passes the result to `extend`.
    """

    def __init__(self, strategy: Strategy, requests: Integers, root_costs: Integers, rows: int) -> None:
        """`requests` gives each root's, rising. A request's frontier has at most `rows` nodes."""
        self._most, self._depths_left = strategy.most_drafted, strategy.lookahead
        self._limit, self._rows = cost_limit(strategy.min_confidence), rows
        self._guesses = strategy.branches if strategy.is_tree else 0
        self._requests, self._root_costs = requests, root_costs
        self._frontier = np.arange(len(requests))
        self._nodes = np.zeros((_RANKED_BY + 1, len(requests)), np.int64)  # parents before their children
        self._nodes[_TREE], self._nodes[_ON_TRUNK] = self._frontier, 1
        self._kept = self._frontier[:0]
        self._ranked = 0

    def extend(self, tokens: NDArray[np.integer], costs: Integers) -> "Frontier":
        """Adds the frontier's children, [frontier, children] with the likeliest first. Returns the next."""
        parents = self._nodes.take(self._frontier, axis=1)
        totals, wanted = parents[_COST, :, None] + costs, costs < IMPOSSIBLE
        row, rank = wanted.nonzero()
        trees, totals, tokens = parents[_TREE][row], totals[wanted], tokens[wanted]
        on_trunk, first = parents[_ON_TRUNK][row] * (rank == 0), self._nodes.shape[1]
        children = np.array([trees, self._frontier[row], tokens, totals, on_trunk, self._ranked + row])
        self._nodes, self._ranked = np.concatenate([self._nodes, children], 1), self._ranked + len(costs)

        # A child costs at least what its parent does, so the nodes that are kept have their ancestors.
        rivals = np.concatenate([self._kept, np.arange(first, first + len(row))])
        places = ranks_within(self._nodes[_TREE][rivals], self._nodes[_COST][rivals])
        confident = np.bincount(trees, totals <= self._limit) > 0  # a tree stops when its best path does
        may_grow = (places[len(self._kept) :] < self._most - 1) & confident[trees]
        self._kept, self._depths_left = rivals[places < self._most], self._depths_left - 1
        (new,) = (may_grow & (self._depths_left > 0)).nonzero()
        if len(new) > self._rows:  # the rows go to the likeliest paths, whichever outcome they follow
            odds = self._root_costs[trees[new]] + totals[new]
            new = new[ranks_within(self._requests[trees[new]], odds) < self._rows]
        self._frontier = first + new
        return Frontier(self._requests[trees[new]], children[_TOKEN][new], row[new], on_trunk[new] > 0)

    def tree(self, root: int) -> Tree:
        own = self._kept[self._nodes[_TREE][self._kept] == root]
        if self._guesses and len(own):
            own = self._trimmed(root, own)
        own = own[np.argsort(-self._nodes[_ON_TRUNK][own], kind="stable")]
        numbers = {node: number for number, node in enumerate([root, *own.tolist()])}
        columns = self._nodes.take(own, axis=1).tolist()
        return Tree(columns[_TOKEN], [numbers[each] for each in columns[_PARENT]], columns[_RANKED_BY])

    def _trimmed(self, root: int, kept: Integers) -> Integers:
        (nodes,) = np.nonzero(self._nodes[_TREE] == root)  # the root is the first
        chances, places = np.exp(self._nodes[_COST][nodes] / -COST_UNIT), nodes.searchsorted(kept)
        parents = nodes.searchsorted(self._nodes[_PARENT][nodes])
        return nodes[worth_verifying(parents, chances, self._nodes[_ON_TRUNK][nodes], places, self._guesses)]


class Frontier(NamedTuple):
    """The nodes that the draft is to run next, in the order of their requests."""

    requests: Integers
    tokens: Integers
    parents: Integers
    """Indices into the previous frontier."""
    on_trunk: NDArray[np.bool_]


def likely_outcomes(
    strategy: Strategy, drafted: Sequence[int], parents: Sequence[int], tokens: NDArray[np.integer],
    costs: Integers,
) -> tuple[Integers, Integers, Integers]:  # fmt: skip
    """Returns the last accepted node, the bonus and the cost of a proposal's likeliest outcomes.

    `tokens` and `costs` are [1 + drafted, choices]: what the draft expects after the root and each node.
    """
    possible = costs < IMPOSSIBLE
    if strategy.sharpness != 1:
        scores = -strategy.sharpness / COST_UNIT * costs
        costs = costs_of(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
    is_drafted = tokens[list(parents)] == np.array(drafted, np.int64)[:, None]
    steps = np.where(is_drafted, costs[list(parents)], IMPOSSIBLE).min(axis=1).tolist()
    reach, depths = [0], [0]
    for parent, step in zip(parents, steps, strict=True):
        reach.append(reach[parent] + step)
        depths.append(depths[parent] + 1)
    child, choice = np.nonzero(is_drafted)
    possible[np.array(parents, np.int64)[child], choice] = False  # the walk would go on to that node
    node, choice = np.nonzero(possible)
    odds = np.array(reach)[node] + costs[node, choice]
    if counts := strategy.fan_out_counts:
        deepest, depth = max(depths), np.array(depths)[node]
        quotas = np.array([*counts[:deepest], sum(counts[deepest:])])  # a short proposal's end gets the rest
        (best,) = np.nonzero(ranks_within(depth, odds) < quotas[depth])
    else:
        best = np.argsort(odds, kind="stable")[: strategy.branches]
    return node[best], tokens[node[best], choice[best]].astype(np.int64), odds[best]
