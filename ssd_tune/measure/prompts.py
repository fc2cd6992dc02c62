"""A workload as token ids, and the loads that each pass draws from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import TypeVar

from ssd_runtime.grammar.compiler import GrammarCompiler
from ssd_runtime.structured_outputs import StructuredOutputsParams
from ssd_tune.measure.load import Load
from ssd_tune.measure.traffic import Arrivals, Request, Traffic
from ssd_tune.measure.traffic import Ids as Ids

Item = TypeVar("Item")


@dataclass(frozen=True)
class Prompts:
    search: Sequence[Ids] = field(repr=False)
    held_out: Sequence[Ids] = field(repr=False)
    longest: Ids = field(repr=False)
    max_tokens: int
    """The highest of any request, like `temperature`."""
    temperature: float
    concurrency: tuple[int, ...]
    strata: Sequence[int] = field(default=(), repr=False)
    """The file that each of `numbered` comes from."""
    grammars: Sequence[StructuredOutputsParams | None] = field(default=(), repr=False)
    """That of each of `numbered`, or none at all."""
    compiler: GrammarCompiler | None = field(default=None, repr=False, compare=False)
    end_tokens: Ids = ()
    with_tools: int = 0
    """How many of `numbered` describe tools."""
    lengths: Sequence[int] = field(default=(), repr=False)
    """The `max_tokens` of each of `numbered`, where they differ."""
    sampling: Sequence[Mapping[str, float]] = field(default=(), repr=False)
    """The sampling settings of each of `numbered`, where rows have their own."""
    sampled: Traffic | None = field(default=None, repr=False)
    timed: Traffic | None = field(default=None, repr=False)
    """The log's first rows, in the order of their times."""

    @cached_property
    def traffic(self) -> Traffic:
        """The sampled rows as requests, or else one for each prompt."""
        sampling = {"temperature": self.temperature}
        requests = [Request(len(ids), self.max_tokens, sampling, n) for n, ids in enumerate(self.numbered)]
        return self.sampled or Traffic(requests, self.numbered, self.grammars)

    def traffic_at(self, arrivals: Arrivals) -> Traffic:
        return self.timed if self.timed and arrivals == Arrivals() else self.traffic

    @property
    def with_grammar(self) -> int:
        return sum(each is not None for each in self.grammars)

    @cached_property
    def numbered(self) -> Sequence[Ids]:
        """The search prompts, then the held-out ones. A prompt's number is its seed too."""
        return [*self.search, *self.held_out]

    def numbers(self, held_out: bool) -> range:
        return range(len(self.search), len(self.numbered)) if held_out else range(len(self.search))

    def forced(self, number: int, answer: Ids) -> Sequence[bool]:
        """Tells which tokens of a prompt's answer its grammar forced. Without one, the list is empty."""
        grammar = self.grammars[number] if self.grammars else None
        return self.compiler.matcher(grammar).forced_along(answer) if self.compiler and grammar else ()

    def load(self, numbers: Sequence[int], max_tokens: int, concurrency: int | None = None) -> Load:
        prompts = [self.numbered[each] for each in numbers]
        load = Load(prompts, max_tokens, concurrency or len(numbers), self.temperature, seeds=list(numbers))
        if self.sampling:
            load = replace(load, sampling=[self.sampling[each] for each in numbers])
        if not self.grammars:
            return load
        grammars = [self.grammars[each] for each in numbers]
        return replace(load, grammars=grammars, end_tokens=self.end_tokens)

    def answers(self, numbers: Sequence[int], max_tokens: int, concurrency: int | None = None) -> Load:
        """As `load`, but each answer ends where its request's would."""
        lengths = [self.lengths[each] for each in numbers] if self.lengths else ()
        return replace(
            self.load(numbers, max_tokens, concurrency), lengths=lengths, ignore_eos=self.traffic.filled
        )

    def for_confirming(self, round_: int, concurrency: int, max_tokens: int, cold: bool = False) -> Load:
        """Returns a round's held-out prompts. In a batch no output ends early, so that it stays full."""
        first = round_ * concurrency
        load = self.answers(cycled(self.numbers(held_out=True), first, concurrency), max_tokens)
        if concurrency > 1:
            length = round(fmean(map(load.length, range(concurrency))))
            load = replace(load, max_tokens=length, lengths=(), ignore_eos=True)
        return replace(load, seed=first, seeds=(), cold=cold)


def cycled(items: Sequence[Item], first: int, count: int) -> list[Item]:
    return [items[index % len(items)] for index in range(first, first + count)]
