"""Imposed acceptance: seeded draws decide what is accepted and what hits, so random weights can be timed.

The engine and the search's replay read the same draws. They depend on the prompt, the seed and a token's
position, so every strategy gets the same draws.
"""

import hashlib
from array import array
from collections.abc import Sequence

MISS_SCALE, MISS_EXPONENT = 0.9, 0.7


def hit_rate(budget: int) -> float:
    """Returns the chance that SSD's cache hits with this fan-out budget. Misses fall as a power of it."""
    return float(1 - MISS_SCALE * budget**-MISS_EXPONENT)


def imposed_rates(acceptance: float) -> str:
    """Returns both rates in a sentence, for wherever a speed under them is shown."""
    return (
        f"Imposed, not measured: {100 * acceptance:g}% of judged tokens are accepted, and with a fan-out "
        f"budget of B, SSD's cache hits at 1 - {MISS_SCALE} × B^-{MISS_EXPONENT} ({hit_rate(12):.0%} at 12)."
    )


class Draws:
    """One request's draws, each uniform from 0 to 1. A position counts the prompt's tokens too."""

    def __init__(self, prompt: Sequence[int], seed: int) -> None:
        self._key = hashlib.blake2b(array("Q", [seed % 2**64, *prompt]).tobytes()).digest()

    def for_token(self, position: int) -> float:
        """Returns the draw for a token drafted at this position. Below the acceptance, it is accepted."""
        return self._draw(2 * position)

    def for_hit(self, position: int) -> float:
        """Returns the draw for a round whose bonus is at this position. Below the hit rate, it is a hit."""
        return self._draw(2 * position + 1)

    def _draw(self, number: int) -> float:
        digest = hashlib.blake2b(self._key + number.to_bytes(8), digest_size=6).digest()
        return int.from_bytes(digest) / 2**48
