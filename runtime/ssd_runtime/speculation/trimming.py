"""Trims a tree for SSD. A node is left to the cache if the guesses would cover its children badly."""

import numpy as np
from numpy.typing import NDArray

MISS_COST = 0.6
"""The share of a round that drafting after a miss is taken to cost."""
_USUAL_CHILDREN = np.array([0.75, 0.1, 0.04, 0.02])
"""The probabilities after a node that the draft has not run."""


def worth_verifying(
    parents: NDArray[np.integer],
    chances: NDArray[np.floating],
    on_trunk: NDArray[np.integer],
    kept: NDArray[np.integer],
    guesses: int,
) -> list[int]:
    """Returns those of the `kept` nodes that stay. Node 0 is the root, and a chance is a whole path's."""
    inside = np.zeros(len(parents), bool)
    inside[0] = inside[kept] = True
    (outside,) = np.nonzero(inside[parents] & ~inside)
    unrun = kept[np.bincount(parents, minlength=len(parents))[kept] == 0]
    after = np.concatenate([parents[outside], unrun.repeat(len(_USUAL_CHILDREN))])
    outcomes = np.concatenate([chances[outside], np.outer(chances[unrun], _USUAL_CHILDREN).ravel()])

    # A guess is worth its chance above that of the guess which it displaces.
    displaced = np.sort(outcomes)[-guesses] if len(outcomes) >= guesses else 0.0
    hit = MISS_COST * chances[inside].sum()  # in tokens
    as_guess = (hit * np.maximum(chances - displaced, 0)).tolist()
    hits = np.bincount(after, hit * np.maximum(outcomes - displaced, 0), len(parents))
    as_node, parent_of, order = (chances + hits).tolist(), parents.tolist(), kept.tolist()
    for node in reversed(order):
        as_node[parent_of[node]] += max(as_node[node], as_guess[node])
    # The trunk goes on wherever another child stays, so a draft that is right is never rejected.
    stays, verified = {node for node in order if as_node[node] >= as_guess[node]}, {0}
    forks = {0, *(parent_of[node] for node in stays)}
    for node in order:
        if parent_of[node] in verified and (node in stays or (on_trunk[node] and parent_of[node] in forks)):
            verified.add(node)
    return sorted(verified)[1:]
