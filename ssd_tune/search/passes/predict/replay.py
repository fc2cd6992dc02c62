"""Plays a trace back under any strategy, with no model run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache, partial
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from ssd_runtime.policy import Strategy
from ssd_runtime.speculation.imposed import hit_rate
from ssd_runtime.speculation.trace import DraftTrace

Spans = tuple[tuple[int, int], ...]
"""Stretches of the trace's tokens: each one's first, which the prompt's pass gives, and its end."""
Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Replayed:
    """The sums of `Stats` over the traced outputs."""

    tokens: int
    rounds: int
    accepted: int
    cache_lookups: int
    cache_hits: int
    accepted_at_least: tuple[int, ...]
    """Entry k: the rounds that accepted more than k tokens."""
    by_prompt: NDArray[np.float64] = field(compare=False, repr=False)
    """Rows of tokens, rounds and rounds that need not wait for the draft, with a column for each output."""

    @cached_property
    def ready(self) -> float:
        return float(self.by_prompt[2].sum() / max(1, self.rounds))

    @property
    def tokens_per_round(self) -> float:
        return self.tokens / self.rounds if self.rounds else 1.0

    @property
    def hit_rate(self) -> float:
        return self.cache_hits / self.cache_lookups if self.cache_lookups else 0.0


def accepts_as_traced(strategy: Strategy, temperature: float) -> bool:
    """Tells whether replay gives the runtime's own tokens per round."""
    drafted = strategy.mode != "ssd" or strategy.fallback == "draft"
    return strategy.mode == "ar" or (drafted and (strategy.acceptance == "coupled" or not temperature))


def is_exact(strategy: Strategy, temperature: float) -> bool:
    """Tells whether replay gives the runtime's own tokens per round and its own hits."""
    fixed = strategy.mode != "ssd" or strategy.fan_out_counts is not None
    return fixed and accepts_as_traced(strategy, temperature)


class Replayer:
    def __init__(self, outputs: Sequence[DraftTrace]) -> None:
        self.outputs = outputs
        lengths = [len(output.ranks) for output in outputs]
        self._spans = tuple(pairwise(accumulate(lengths, initial=0)))
        self._ranks = np.array([rank for output in outputs for rank in output.ranks], dtype=np.int64)
        self._logprobs = np.array([row for output in outputs for row in output.top_logprobs], np.float32)
        self._ngram = [count for output in outputs for count in output.ngram_matches]
        self._hit_draws = np.array([draw for output in outputs for draw in output.hit_draws])
        self._last = np.repeat(np.cumsum(lengths, dtype=np.int64) - 1, lengths)  # of each token's output
        index = np.arange(self.tokens)
        refused = np.minimum.accumulate(np.where(self._ranks > 0, index, self.tokens)[::-1])[::-1]
        self._streak = np.minimum(refused, self._last + 1) - index  # the draft's choices in a row, from here
        self.replay = cache(partial(self._replay, spans=self._spans))
        self._drafted_rounds = lru_cache(64)(self._rounds)
        self._budget_needed = cache(self._adaptive_budget_needed)

    @property
    def tokens(self) -> int:
        return len(self._ranks)

    def replay_starts(self, strategy: Strategy, lengths: Sequence[tuple[int, int]]) -> Replayed | None:
        """Replays the first tokens of some outputs, given as (output, count). None if one is shorter."""
        spans = tuple((self._spans[output][0], self._spans[output][0] + count) for output, count in lengths)
        fits = all(
            end <= self._spans[output][1] for (_, end), (output, _) in zip(spans, lengths, strict=True)
        )
        return self._replay(strategy, spans) if fits else None

    def _replay(self, strategy: Strategy, spans: Spans) -> Replayed:
        length, is_ssd = strategy.lookahead, strategy.mode == "ssd"
        held = self._cache_hits(strategy) if is_ssd else np.zeros(self.tokens, bool)
        if by_ngram := is_ssd and strategy.fallback == "ngram":
            owners, _, accepted, hits = self._rounds(length, spans, strategy, held.tolist())
        else:
            owners, starts, accepted, _ = self._drafted_rounds(length, spans)
            hits = held[starts]
        asked = np.diff(owners, append=-1) == 0  # nothing is looked up after an output's last round
        by_prompt = np.array(
            [
                [max(0, end - first - 1) for first, end in spans],
                np.bincount(owners, minlength=len(spans)),
                np.bincount(owners, asked if by_ngram else asked * hits, minlength=len(spans)),
            ],
            np.float64,
        )
        at_least = np.bincount(accepted, minlength=length + 1)[:0:-1].cumsum()[::-1]
        counts = by_prompt[0].sum(), len(owners), at_least.sum(), is_ssd * asked.sum(), (asked * hits).sum()
        tokens, rounds, kept, lookups, found = map(int, counts)
        return Replayed(tokens, rounds, kept, lookups, found, tuple(at_least.tolist()), by_prompt)

    def _rounds(
        self, length: int, spans: Spans, ngrams: Strategy | None = None, held: Sequence[bool] = ()
    ) -> Integers:
        """Returns rows of each round's span, first token, accepted count and, under `ngrams`, cache hit."""
        drafted, rounds = np.minimum(self._streak, length).tolist(), []
        counts = ngrams.fan_out_counts if ngrams else None
        for span, (first, end) in enumerate(spans):
            position, hit = first + 1, True
            while position < end:
                if ngrams and not hit:  # an estimate, from the rank of the n-gram proposal's bonus token
                    accepted = min(self._ngram[position], length)
                    guesses = counts[accepted] if counts else ngrams.fan_out_budget / (accepted + 2)
                    hit = self._ranks.item(min(position + accepted, end - 1)) < guesses
                else:
                    accepted, hit = drafted[position], not ngrams or held[position]
                rounds.append((span, position, accepted, hit))
                position += accepted + 1
        return np.array(rounds, np.int64).reshape(-1, 4).T

    def _outcomes(self, length: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns, for a round that starts at each token, how many it accepts and the rank of its bonus."""
        return np.minimum(self._streak, length), self._ranks[self._bonuses(length)]

    def _bonuses(self, length: int) -> Integers:
        """Returns, for a round that starts at each token, where its bonus is."""
        return np.minimum(np.arange(self.tokens) + np.minimum(self._streak, length), self._last)

    def _cache_hits(self, strategy: Strategy) -> NDArray[np.bool_]:
        """Tells whether the cache holds the outcome of a round that starts at each token."""
        length, counts = strategy.draft_length, strategy.fan_out_counts
        if len(self._hit_draws):
            held = self._hit_draws[self._bonuses(length)] < hit_rate(strategy.branches)
        elif counts is None:
            held = self._budget_needed(length, strategy.sharpness) <= strategy.fan_out_budget
        else:
            depth, rank = self._outcomes(length)
            # Below the last position, rank 0 is the drafted token, which takes up no guess.
            held = rank < np.array(counts)[depth] + np.where(depth < length, 1, 0)
        return np.asarray(held)

    def _adaptive_budget_needed(self, length: int, sharpness: float) -> NDArray[np.float64]:
        """Returns the true outcome's place among all outcomes, by likelihood.

        An estimate: past a rejection, the draft's confidence on the true text stands in for that on its own.
        """
        if not self.tokens:
            return np.zeros(0)
        weights = np.exp(sharpness * (self._logprobs - self._logprobs[:, :1]))
        unlisted = np.maximum(0, 1 - np.exp(self._logprobs).sum(1, keepdims=True))
        unlisted *= weights[:, -1:] / np.maximum(np.exp(self._logprobs[:, -1:]), 1e-30)
        chances = weights / (weights.sum(1, keepdims=True) + np.minimum(unlisted, 1e3 * weights[:, -1:]))
        start = np.arange(self.tokens)
        scores = chances[np.minimum(start[:, None] + np.arange(length + 1), self._last[:, None])]
        scores[:, 1:] *= np.cumprod(scores[:, :-1, 0], axis=1)[:, :, None]  # [start, depth, rank]
        scores[:, :-1, 0] = 0
        depth, rank = self._outcomes(length)
        listed = scores.shape[2]
        true = scores[start, depth, np.minimum(rank, listed - 1)]
        return np.where(rank < listed, 1.0 + (scores > true[:, None, None]).sum((1, 2)), np.inf)
