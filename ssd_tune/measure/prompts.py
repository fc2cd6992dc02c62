"""A workload as token ids, and the loads that each pass draws from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ssd_tune.measure.load import Load

Ids = Sequence[int]


@dataclass(frozen=True)
class Prompts:
    search: Sequence[Ids] = field(repr=False)
    held_out: Sequence[Ids] = field(repr=False)
    longest: Ids = field(repr=False)
    max_tokens: int
    temperature: float
    concurrency: tuple[int, ...]

    def for_trace(self, first: int, count: int, max_tokens: int) -> Load:
        prompts = self.search[first : first + count]
        return Load(prompts, max_tokens, len(prompts), self.temperature, seed=first)

    def for_trial(self, concurrency: int, max_tokens: int, cold: bool = False) -> Load:
        """Returns the load of every trial: prompts of middling length, whose outputs never end early."""
        by_length = sorted(self.search, key=len)
        prompts = _cycled(by_length, max(0, (len(by_length) - concurrency) // 2), concurrency)
        return Load(prompts, max_tokens, concurrency, self.temperature, ignore_eos=True, cold=cold)

    def for_confirming(self, round_: int, concurrency: int, max_tokens: int, cold: bool = False) -> Load:
        """Returns a round's held-out prompts. In a batch no output ends early, so that it stays full."""
        first = round_ * concurrency
        prompts = _cycled(self.held_out, first, concurrency)
        return Load(prompts, max_tokens, concurrency, self.temperature, first, concurrency > 1, cold)


def _cycled(prompts: Sequence[Ids], first: int, count: int) -> list[Ids]:
    return [prompts[index % len(prompts)] for index in range(first, first + count)]
