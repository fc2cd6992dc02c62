"""Plays a trace back under any strategy, with no model run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ssd_runtime.policy import Strategy
from ssd_runtime.speculation.trace import DraftTrace
from ssd_tune.search.passes.predict.geometric import fit_geometric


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
        self.geometric = fit_geometric(outputs)
        self._lengths = [len(output.ranks) for output in outputs]
        self._ranks = np.array([rank for output in outputs for rank in output.ranks], dtype=np.int64)
        self._logprobs = np.array([row for output in outputs for row in output.top_logprobs])
        self._ngram = [count for output in outputs for count in output.ngram_matches]
        self._last = np.repeat(np.cumsum(self._lengths) - 1, self._lengths)  # of each token's output
        self._streak = np.zeros_like(self._ranks)  # draft's choices in a row, from each token on
        for index in reversed(range(len(self._ranks))):
            if self._ranks[index] == 0:
                self._streak[index] = 1 + (self._streak[index + 1] if index < self._last[index] else 0)
        self.replay = cache(self._replay)
        self._budget_needed = cache(self._adaptive_budget_needed)

    @property
    def tokens(self) -> int:
        return len(self._ranks)

    def _replay(self, strategy: Strategy) -> Replayed:
        length = strategy.lookahead
        drafted = np.minimum(self._streak, length).tolist()
        cache_hits = self._cache_hits(strategy) if strategy.mode == "ssd" else None
        rounds_by_accepted = [0] * (length + 1)
        lookups: Counter[bool | None] = Counter()
        end = 0
        for count in self._lengths:
            position, end, hit = end + 1, end + count, None  # the first token comes from the prompt's pass
            while position < end:
                by_ngram = hit is False and strategy.fallback == "ngram"
                accepted = min(self._ngram[position], length) if by_ngram else drafted[position]
                rounds_by_accepted[accepted] += 1
                lookups[hit] += 1
                if by_ngram:
                    hit = self._hits_after_ngram(strategy, position, accepted)
                elif cache_hits is not None:
                    hit = cache_hits[position]
                position += accepted + 1
        at_least = tuple(sum(rounds_by_accepted[depth + 1 :]) for depth in range(length))
        tokens = self.tokens - len(self._lengths)
        hits, misses = lookups[True], lookups[False]
        return Replayed(tokens, sum(rounds_by_accepted), sum(at_least), hits + misses, hits, at_least)

    def _outcomes(self, length: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns, for a round that starts at each token, how many it accepts and the rank of its bonus."""
        depth = np.minimum(self._streak, length)
        return depth, self._ranks[np.minimum(np.arange(self.tokens) + depth, self._last)]

    def _cache_hits(self, strategy: Strategy) -> list[bool]:
        """Tells whether the cache holds the outcome of a round that starts at each token."""
        length, counts = strategy.draft_length, strategy.fan_out_counts
        if counts is None:
            held = self._budget_needed(length, strategy.sharpness) <= strategy.fan_out_budget
        else:
            depth, rank = self._outcomes(length)
            # Below the last position, rank 0 is the drafted token, which takes up no guess.
            held = rank < np.array(counts)[depth] + np.where(depth < length, 1, 0)
        return [bool(each) for each in held.tolist()]

    def _hits_after_ngram(self, strategy: Strategy, position: int, accepted: int) -> bool:
        """Estimates whether the cache holds an n-gram proposal's outcome, from its bonus token's rank."""
        counts = strategy.fan_out_counts
        guesses = counts[accepted] if counts else strategy.fan_out_budget / (accepted + 2)
        return bool(self._ranks[min(position + accepted, self._last[position])] < guesses)

    def _adaptive_budget_needed(self, length: int, sharpness: float) -> NDArray[np.float64]:
        """Returns the true outcome's place among all outcomes, by likelihood.

        An estimate: past a rejection, the draft's confidence on the true text stands in for that on its own.
        """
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
