"""What is timed: decoding, prefill and batches, on the same token ids for every engine."""

import math
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice
from typing import Literal

from benchmarks.prompts import unseen_first
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_tune.workloads import Workload

Batch = list[list[int]]
Kind = Literal["decode", "prefill", "batch"]
_CONTEXT_BLOCK = 128
_DRAFT_ROOM = 32


@dataclass(frozen=True)
class Sizes:
    """The defaults are small, since a peer may decode only a few tokens a second."""

    decode_rounds: int = 18
    rounded_rounds: int = 8  # in place of decode_rounds, for a rounded target
    decode_tokens: int = 128  # as in the workload that our configs are tuned for
    longest_prompt: int = 200
    plain_tokens: int = 12
    prefill_rounds: int = 2
    prefill_tokens: int = 512
    batch_rounds: int = 2
    batch: int = 8
    batch_tokens: int = 32
    longest_batch_prompt: int = 80
    brief_rounds: int = 3
    brief_tokens: int = 24
    draft_sweep_tokens: int = 64


@dataclass(frozen=True)
class Stage:
    kind: Kind
    batches: list[Batch]
    """One for each round."""
    max_tokens: int
    plain_tokens: int | None = None
    """Plain decoding is as fast on any text, so it reads and writes only this many tokens of a round."""

    def request(self, number: int, speculates: bool) -> tuple[Batch, int]:
        """Returns a round's prompts, and the most tokens in each answer."""
        if speculates or self.plain_tokens is None:
            return self.batches[number], self.max_tokens
        return [prompt[-self.plain_tokens :] for prompt in self.batches[number]], self.plain_tokens

    @property
    def width(self) -> int:
        return max(map(len, self.batches))

    @property
    def context(self) -> int:
        """The tokens that the longest request needs, in whole blocks."""
        longest = max(map(len, chain.from_iterable(self.batches))) + self.max_tokens + _DRAFT_ROOM
        return math.ceil(longest / _CONTEXT_BLOCK) * _CONTEXT_BLOCK


@dataclass(frozen=True)
class Stages:
    decode: Stage
    prefill: Stage
    batch: Stage
    brief_decode: Stage
    """The start of `decode`, for sweeps and for the peers that are far behind."""
    draft_sweep: Stage
    """A longer start, since a draft's best length depends on the text."""

    @classmethod
    def of(cls, workload: Workload, tokenizer: Tokenizer, sizes: Sizes, rounded: bool) -> "Stages":
        rounds = sizes.rounded_rounds if rounded else sizes.decode_rounds
        alone = unseen_first(workload, tokenizer, sizes.longest_prompt, rounds)
        needed = sizes.batch_rounds * sizes.batch
        together = iter(unseen_first(workload, tokenizer, sizes.longest_batch_prompt, needed))
        text = cycle(chain.from_iterable(alone))
        decode = Stage("decode", [[each] for each in alone], sizes.decode_tokens, sizes.plain_tokens)
        long = [[list(islice(text, sizes.prefill_tokens))] for _ in range(sizes.prefill_rounds)]
        batches = [list(islice(together, sizes.batch)) for _ in range(sizes.batch_rounds)]
        brief = replace(decode, batches=decode.batches[: sizes.brief_rounds], max_tokens=sizes.brief_tokens)
        prefill, batch = Stage("prefill", long, 1), Stage("batch", batches, sizes.batch_tokens)
        return cls(decode, prefill, batch, brief, replace(brief, max_tokens=sizes.draft_sweep_tokens))

    @property
    def brief_prefill(self) -> Stage:
        return Stage("prefill", self.brief_decode.batches, 1)
