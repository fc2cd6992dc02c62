"""The paper's model of a draft: tokens are accepted at rate a, and misses fall as F^-r with F guesses."""

from collections.abc import Sequence

import numpy as np

from ssd_runtime.speculation.trace import TOP, DraftTrace

ASSUMED_A, ASSUMED_R = 0.75, 0.7
"""For random weights, and for a trace too short to fit."""


def fit_geometric(outputs: Sequence[DraftTrace]) -> tuple[float, float]:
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


def assumed_trace(a: float = ASSUMED_A, r: float = ASSUMED_R, tokens: int = 2000) -> list[DraftTrace]:
    """Draws the trace of a draft with this a and r."""
    beyond = (1 - a) * np.arange(1, TOP + 1) ** -r  # the chance of a rank above 0, 1, 2, ...
    chances = -np.diff([1.0, *beyond, 0.0])
    ranks = np.random.default_rng(0).choice(TOP + 1, size=tokens, p=chances)
    return [DraftTrace(ranks.tolist(), [np.log(chances[:TOP]).tolist()] * tokens, [0] * tokens)]
