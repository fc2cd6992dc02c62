"""Where the rows of a tree stand, and which slots hold their ancestors.

A tree's trunk lies in its request's pages, as a chain does. Every other node has a scratch slot.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ssd_runtime.policy import MAX_DRAFT_LENGTH

Places = NDArray[np.int32]
"""For each row: its position, its fork, and the slots of its positions from the fork on. See `Scratch`."""
POSITION, FORK, SLOTS = range(3)
MOST_SLOTS = 2 * MAX_DRAFT_LENGTH
"""Under SSD, a path leads through the tree that is being verified, then through the next."""


def trunk_length(parents: Sequence[int]) -> int:
    """Counts the leading nodes of which each is the child of the one before."""
    return next((index for index, parent in enumerate(parents) if parent != index), len(parents))


def in_pages(start: int, count: int) -> Places:
    places = np.zeros((count, SLOTS + MOST_SLOTS), np.int32)
    places[:, POSITION] = range(start, start + count)
    places[:, FORK] = places[:, POSITION] + 1
    return places


def tree_places(start: int, paged: int, parents: Sequence[int], first_slot: int) -> Places:
    """Places `paged` tokens from `start` on, and then a tree whose root is the last of them."""
    root, trunk = paged - 1, trunk_length(parents)
    places = in_pages(start, paged + len(parents))
    for node, parent in enumerate(parents[trunk:], trunk):
        place = places[paged + node]
        place[:] = places[root + parent]
        place[POSITION] += 1
        place[SLOTS + place[POSITION] - place[FORK]] = first_slot + node
    return places


def child_places(parents: Places, first_slot: int, paged: NDArray[np.bool_] | None = None) -> Places:
    """Places one child of each parent, in consecutive slots. Those that are `paged` continue a trunk."""
    places, rows = parents.copy(), np.arange(len(parents))
    places[:, POSITION] += 1
    places[rows, SLOTS + places[:, POSITION] - places[:, FORK]] = first_slot + rows
    if paged is not None:
        places[:, FORK] += paged
    return places
