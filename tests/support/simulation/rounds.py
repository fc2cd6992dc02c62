"""What a strategy's rounds accept and hit: one round at a time, and summed over the population."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from .text import ANSWER_LENGTHS, PERIOD, PROMPT_LENGTHS, TEXTS, adaptive_places


class Outcomes:
    """Takes one text and position, or arrays of them."""

    def __init__(self, draft, strategy):
        self._draft, self._length, self._budget = draft, strategy.lookahead, strategy.branches
        self._counts = self._places = None
        if self._budget and strategy.fan_out == "adaptive":
            self._places = adaptive_places(draft, self._length, strategy.sharpness)
        elif self._budget:
            self._counts = np.array(strategy.fan_out_counts)

    def of(self, text, position, by_ngram):
        """Returns the tokens accepted, and whether the speculation cache holds the next round."""
        draft, at = self._draft, (text, position % PERIOD)
        matches = draft.ngram_matches if by_ngram else draft.matches
        accepted = np.minimum(matches[at], self._length, dtype=int)
        if not self._budget:
            return accepted, False
        rank = draft.ranks[text, (position + accepted) % PERIOD]
        if self._counts is not None:  # the draft's own rejected token takes no guess
            return accepted, rank < self._counts[accepted] + ((accepted < self._length) & (not by_ngram))
        if by_ngram:  # the draft doubts the first wrong token, so no guess goes deeper
            return accepted, rank < self._budget // (accepted + 1)
        return accepted, self._places[at] < self._budget


@dataclass(frozen=True)
class MeanRound:
    tokens: float
    context: float
    first: float
    """The share of rounds that are a request's first."""
    missed: float
    """The share of rounds that follow a miss of the speculation cache."""


@cache
def mean_round(draft, strategy, max_tokens):
    """Decodes every text of the population to its end."""
    outcomes, ends = Outcomes(draft, strategy), np.minimum(ANSWER_LENGTHS, max_tokens)
    texts, positions, missed = np.arange(TEXTS), np.ones(TEXTS, int), np.zeros(TEXTS, bool)
    rounds = context = misses = 0
    while len(texts):
        rounds, misses = rounds + len(texts), misses + missed.sum()
        context += (PROMPT_LENGTHS[texts] + positions).sum()
        accepted, hit = outcomes.of(texts, positions, False)
        if strategy.fallback == "ngram" and missed.any():
            accepted[missed], hit[missed] = outcomes.of(texts[missed], positions[missed], True)
        if strategy.branches:
            missed = ~hit
        positions = positions + accepted + 1
        live = positions < ends[texts]
        texts, positions, missed = texts[live], positions[live], missed[live]
    return MeanRound(*(float(each / rounds) for each in ((ends - 1).sum(), context, TEXTS, misses)))
