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
    takes_part: Callable[[Name, int], bool] = lambda name, number: True,
) -> dict[Name, list[Result]]:
    """Calls each contender with the round's number, in the order A B C, C B A, A B C and so on.

    After `least` rounds, no round starts that would end after `deadline`. The lists are equally long,
    unless `takes_part` leaves a contender out of some rounds.
    """
    results: dict[Name, list[Result]] = {name: [] for name in contenders}
    spent = dict.fromkeys(contenders, 0.0)
    for number in range(rounds):
        names = [name for name in contenders if takes_part(name, number)]
        expected = sum(spent[name] / len(results[name]) for name in names if results[name])
        if number >= max(1, least) and clock() + expected > deadline:
            break
        for name in reversed(names) if number % 2 else names:
            start = clock()
            results[name].append(contenders[name](number))
            spent[name] += clock() - start
    return results
