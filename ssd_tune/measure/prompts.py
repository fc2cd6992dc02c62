"""A workload as token ids, and the loads that each pass draws from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from ssd_tune.measure.load import Load

Ids = Sequence[int]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Prompts:
    search: Sequence[Ids] = field(repr=False)
    held_out: Sequence[Ids] = field(repr=False)
    longest: Ids = field(repr=False)
    max_tokens: int
    temperature: float
    concurrency: tuple[int, ...]
    strata: Sequence[int] = field(default=(), repr=False)
    """The file that each of `numbered` comes from."""

    @cached_property
    def numbered(self) -> Sequence[Ids]:
        """The search prompts, then the held-out ones. A prompt's number is its seed too."""
        return [*self.search, *self.held_out]

    def numbers(self, held_out: bool) -> range:
        return range(len(self.search), len(self.numbered)) if held_out else range(len(self.search))

    def load(self, numbers: Sequence[int], max_tokens: int, concurrency: int | None = None) -> Load:
        prompts = [self.numbered[each] for each in numbers]
        return Load(prompts, max_tokens, concurrency or len(numbers), self.temperature, seeds=list(numbers))

    def for_confirming(self, round_: int, concurrency: int, max_tokens: int, cold: bool = False) -> Load:
        """Returns a round's held-out prompts. In a batch no output ends early, so that it stays full."""
        first = round_ * concurrency
        prompts = cycled(self.held_out, first, concurrency)
        return Load(prompts, max_tokens, concurrency, self.temperature, first, concurrency > 1, cold)


def cycled(items: Sequence[Item], first: int, count: int) -> list[Item]:
    return [items[index % len(items)] for index in range(first, first + count)]
