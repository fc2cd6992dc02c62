"""A workload as a stream of requests: their lengths, sampling, shared prefixes and times of arrival."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from ssd_runtime.structured_outputs import StructuredOutputsParams
from ssd_tune.measure.load import Load

Ids = Sequence[int]
BLOCK_TOKENS = 512
"""What one of Mooncake's hash ids stands for."""
_MARK_TOKENS = 8  # the digits that tell a block or a lap from every other


@dataclass(frozen=True)
class Arrivals:
    """How requests come: so many in flight, or at a rate. With neither, they keep their log's times."""

    concurrency: int | None = None
    rate: float | None = None
    """Requests a second, at random."""

    def __str__(self) -> str:
        if self.concurrency:
            return f"concurrency {self.concurrency}"
        return f"{self.rate:.3g} requests/s" if self.rate else "the log's times"


def random_times(count: int, rate: float, seed: int) -> list[float]:
    """Returns Poisson arrivals from time 0, scaled to the exact rate as in `vllm bench serve`."""
    draw = random.Random(seed).expovariate
    ends = list(accumulate((draw(1) for _ in range(count)), initial=0.0))
    return [each / ends[-1] * count / rate for each in ends[:-1]]


class Request(NamedTuple):
    prompt_tokens: int
    max_tokens: int
    sampling: Mapping[str, float]
    """Fields of `SamplingParams`."""
    text: int
    """Its place in `Traffic.texts`."""
    shared: int = 0
    """The prompt's first tokens that a server has read before: in an earlier request, or in many others."""
    common: int = 0
    """Of those, the tokens that many other prompts have too, such as a system prompt."""
    time: float = 0.0
    """Seconds after the first request."""
    blocks: Sequence[int] = ()


@dataclass(frozen=True, repr=False)
class Traffic:
    """The requests repeat in laps, so any number names one.

    In each later lap, a prompt gets the lap's number after its common prefix. The prefix cache then holds as
    much of it as in the first lap, and no more.
    """

    requests: Sequence[Request]
    texts: Sequence[Ids]
    grammars: Sequence[StructuredOutputsParams | None] = ()
    """That of each text, or none at all."""
    digits: Ids = field(default=range(10))
    """The token for each."""
    filled: bool = False
    """Whether the requests have only lengths, which `texts` fill. Each answer then has its exact length."""
    context: int = 2**30

    def request(self, number: int) -> Request:
        lap, index = divmod(number, len(self.requests))
        own = self.requests[index]
        if not lap or self.filled:
            return own
        added = len(str(lap))
        size = min(own.prompt_tokens + added, self.longest - 1)
        return own._replace(
            prompt_tokens=size,
            max_tokens=min(own.max_tokens, self.longest - size),
            shared=min(own.shared + added * (own.shared > own.common), size - 1),
        )

    def prompt(self, number: int) -> list[int]:
        lap, index = divmod(number, len(self.requests))
        own = self.requests[index]
        if not self.filled:
            text, mark = self.texts[own.text], [self.digits[int(each)] for each in str(lap or "")]
            cut = len(text) + len(mark) - self.request(number).prompt_tokens  # if it fills the context
            return [*text[: own.common], *mark, *text[own.common + cut :]]
        names = [f"{lap} block {each}" for each in own.blocks] or [f"{lap} row {index}"]
        sizes = [*[BLOCK_TOKENS] * (len(names) - 1), own.prompt_tokens - BLOCK_TOKENS * (len(names) - 1)]
        return [token for name, size in zip(names, sizes, strict=True) for token in self._block(name, size)]

    def times(self, arrivals: Arrivals, count: int, first: int = 0) -> list[float]:
        """Returns when each request arrives. In a closed loop, the list is empty."""
        if arrivals.concurrency:
            return []
        if arrivals.rate:
            return random_times(count, arrivals.rate, first)
        size = len(self.requests)
        period = self.requests[-1].time * size / max(1, size - 1)
        times = [n // size * period + self.requests[n % size].time for n in range(first, first + count)]
        return [each - times[0] for each in times]

    def load(self, arrivals: Arrivals, count: int, first: int = 0) -> Load:
        """Returns these requests, with a prefix cache that holds what it would have before the first."""
        numbers = range(first, first + count)
        requests, prompts = list(map(self.request, numbers)), list(map(self.prompt, numbers))
        cached: list[list[int]] = []
        for index, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
            prefix = prompt[: request.shared]
            if prefix and not any(each[: len(prefix)] == prefix for each in (*cached, *prompts[:index])):
                cached.append(prefix)
        return Load(
            prompts,
            max(each.max_tokens for each in requests),
            arrivals.concurrency or count,
            max(each.sampling["temperature"] for each in requests),
            ignore_eos=self.filled,
            cold=True,
            seeds=list(numbers) if self.filled else [each.text for each in requests],
            grammars=[self.grammars[each.text] for each in requests] if self.grammars else (),
            lengths=[each.max_tokens for each in requests],
            sampling=[each.sampling for each in requests],
            cached=cached,
            times=self.times(arrivals, count, first),
        )

    @cached_property
    def longest(self) -> int:
        """The most tokens in a prompt with its answer, in any lap."""
        return min(
            self.context, max(each.prompt_tokens + each.max_tokens for each in self.requests) + _MARK_TOKENS
        )

    @cached_property
    def shared(self) -> float:
        """The share of the prompts' tokens that a prefix cache can hold."""
        return sum(each.shared for each in self.requests) / sum(each.prompt_tokens for each in self.requests)

    def _block(self, name: str, size: int) -> list[int]:
        """Returns random digits, then real prompts. The last is whole if it fits, and is the one answered."""
        draw, parts, length = random.Random(name), [], 0
        mark = draw.choices(self.digits, k=min(size, _MARK_TOKENS))
        while length < size - len(mark):
            parts.append(draw.choice(self.texts))
            length += len(parts[-1])
        return mark + [token for part in reversed(parts) for token in part][length + len(mark) - size :]
