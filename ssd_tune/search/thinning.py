"""Picks a few of a dimension's values to try where proposals vary in size, so that the points stay few."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ssd_runtime.policy import (
    MAX_DRAFT_LENGTH,
)

Point = Mapping[str, Any]
"""A value for each dimension that applies."""
Thinning = Callable[[Sequence[Any], Point], Sequence[Any]]


def first_only(values: Sequence[Any], _: Point) -> Sequence[Any]:
    return values[:1]


def _spaced(values: Sequence[int], ratio: float) -> list[int]:
    """Returns the largest value, then each that is at most `ratio` times the last one taken."""
    kept: list[int] = []
    for value in sorted(values, reverse=True):
        if not kept or value <= ratio * kept[-1]:
            kept.append(value)
    return kept[::-1]


def few_lengths(values: Sequence[int], point: Point) -> Sequence[int]:
    """Returns spaced draft lengths, since K is only a limit. A tree is no deeper than it has nodes."""
    deepest = max(point.get("tree_nodes") or MAX_DRAFT_LENGTH, min(values))
    return _spaced([each for each in values if each <= deepest], 3 / 4)


def few_limits(values: Sequence[float], point: Point) -> Sequence[float]:
    """Returns the lowest confidence limit for a tree, which has many paths, and all for a chain."""
    return [min(filter(None, values), default=0.0)] if point.get("tree_nodes") else values


def few_budgets(values: Sequence[int], point: Point) -> Sequence[int]:
    """Returns spaced budgets of at least half a tree's nodes. With fewer guesses it seldom hits."""
    least = min(point.get("tree_nodes", 0) / 2, max(values))
    return _spaced([each for each in values if each >= least], 1 / 2)
