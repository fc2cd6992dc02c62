"""Runs contenders in turn, so that a drifting machine treats them all alike."""

import math
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

Name = TypeVar("Name", bound=Hashable)
Result = TypeVar("Result")


def alternate(
    contenders: Mapping[Name, Callable[[int], Result]],
    rounds: int,
    *,
    deadline: float = math.inf,
    least: int = 2,
    clock: Callable[[], float] = time.monotonic,
) -> dict[Name, list[Result]]:
    """Call each contender with the round's number, in the order A B C, C B A, A B C and so on.

    After `least` rounds, no round starts that would end after `deadline`. The lists are equally long.
    """
    results: dict[Name, list[Result]] = {name: [] for name in contenders}
    start = clock()
    for number in range(rounds):
        if number >= max(1, least) and clock() + (clock() - start) / number > deadline:
            break
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(contenders[name](number))
    return results
