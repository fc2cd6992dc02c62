"""How a draft ranks each token that the target wrote. It holds no token, so none of the user's text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

ASSUMED_A, ASSUMED_R = 0.75, 0.7
"""For random weights, and for a trace too short to fit."""
TOP = 32


@dataclass(frozen=True)
class TracedOutput:
    """One entry for each token of an output."""

    ranks: Sequence[int]
    """0 is the draft's own choice."""
    top_logprobs: Sequence[Sequence[float]]
    """The draft's `TOP` best, falling."""
    ngram_matches: Sequence[int]
    """How many tokens from here on an n-gram proposal gets right."""


def fit_geometric(outputs: Sequence[TracedOutput]) -> tuple[float, float]:
    """The acceptance rate a, and the power r at which misses fall with the guesses at a position."""
    ranks = np.array([rank for output in outputs for rank in output.ranks[1:]])
    if not len(ranks):
        return ASSUMED_A, ASSUMED_R
    a = round(float(np.clip(np.mean(ranks == 0), 0.01, 0.99)), 2)
    guesses = np.arange(1, 17)
    misses = np.array([np.sum(ranks > count) for count in guesses])
    seen = misses >= 3
    if seen.sum() < 3:
        return a, ASSUMED_R
    slope = np.polyfit(np.log(guesses[seen]), np.log(misses[seen]), 1)[0]
    return a, round(float(np.clip(-slope, 0.05, 4)), 2)


def assumed_trace(a: float = ASSUMED_A, r: float = ASSUMED_R, tokens: int = 2000) -> list[TracedOutput]:
    """A draft that is accepted at rate `a` and whose misses fall as F^-r."""
    beyond = (1 - a) * np.arange(1, TOP + 1) ** -r  # the chance of a rank above 0, 1, 2, ...
    chances = -np.diff([1.0, *beyond, 0.0])
    ranks = np.random.default_rng(0).choice(TOP + 1, size=tokens, p=chances)
    return [TracedOutput(ranks.tolist(), [np.log(chances[:TOP]).tolist()] * tokens, [0] * tokens)]
