"""How much a host slows memory-bound and compute-bound work at each moment."""

from dataclasses import dataclass

import numpy as np

_STEP, _STEPS = 0.25, 2**14  # the conditions repeat after 68 minutes
_FLAGGED = 0.2


@dataclass(frozen=True)
class Noise:
    jitter: float = 0.0
    """The standard deviation of one pass or round."""
    drift: float = 0.0
    """The standard deviation of the slow change, over periods of 15 s to 10 minutes."""
    bursts_per_minute: float = 0.0
    """Each lasts 4 s on average, and slows reading by up to 50% and multiplying by up to 90%."""


class Host:
    def __init__(self, noise, seed):
        random, times = np.random.default_rng([seed, 1]), np.arange(_STEPS, dtype=np.float32) * _STEP

        def drift():
            rates, phases = 2 * np.pi / (15 * 40 ** random.random((8, 1))), 2 * np.pi * random.random((8, 1))
            return noise.drift * np.sin((rates * times + phases).astype(np.float32)).sum(axis=0) / 2

        common = drift()
        self._factors = np.exp([0.7 * (common + drift()) for _ in ("memory", "compute")], dtype=float).T
        self._flagged = np.zeros(_STEPS, bool)
        for start in random.integers(_STEPS, size=round(noise.bursts_per_minute * _STEPS * _STEP / 60)):
            burst = slice(start, start + 1 + int(random.exponential(4) / _STEP))
            self._factors[burst] *= 1 + random.random(2) * (0.5, 0.9)
            self._flagged[burst] |= random.random() < _FLAGGED
        self._sums = np.cumsum(self._factors, axis=0)
        self._jitter = random.lognormal(-(noise.jitter**2) / 2, noise.jitter, 2**15).tolist()
        self._draws = 0

    def at(self, seconds):
        """Returns the factors on memory-bound and compute-bound time."""
        return self._factors[int(seconds / _STEP) % _STEPS].tolist()

    def mean_until(self, seconds):
        last = min(int(seconds / _STEP), _STEPS - 1)
        return (self._sums[last] / (last + 1)).tolist()

    def jitter(self):
        self._draws += 1
        return self._jitter[self._draws % len(self._jitter)]

    def disturbance(self, start, end):
        """Reports a neighbour that a monitor can see, if it ran for a quarter of this time."""
        steps = np.arange(int(start / _STEP), int(end / _STEP) + 1) % _STEPS
        return "another process used the devices" if self._flagged[steps].mean() >= 0.25 else None
