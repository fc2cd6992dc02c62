"""Separates what a round costs from what the machine was doing meanwhile.

A timing's logarithm is a sum of effects, plus noise: its own, and bursts and slow drift, both those that all
timings share and those of its kind alone. Plain decoding follows the memory bus and a wide verify does not,
so each kind has its own sizes. They are fitted, so neighbouring timings cancel a drift between them, and do
not count as independent samples.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
_SHARED_SECONDS, _KIND_SECONDS = (3.0, 60.0), (8.0, 60.0)  # how long a burst and a drift last
_USUAL_NOISE = 0.03
_USUAL_SHARE = 0.3  # each shared part's variance beside a timing's own
_PRIOR_TIMINGS = 0.5  # what those two guesses count as
_POOLED_TIMINGS = 1.0  # what all kinds' size counts as in one kind's
_OUTLIER = 2.5  # standard deviations, beyond which a timing loses weight


@dataclass(frozen=True)
class Timing:
    """When and how some rounds were timed."""

    time: float
    kind: Hashable
    """Equal for rounds that a busy machine slows alike."""
    weight: float = 1.0
    run: Hashable = None
    """Equal for timings by one clock."""


@dataclass(frozen=True)
class Effects:
    mean: Array
    covariance: Array
    level: float
    """Add this to a prediction for the mean time of a round: slow rounds weigh more than in logarithms."""
    freedom: float
    """Degrees of freedom."""


@dataclass(frozen=True)
class Noise:
    variances: Array
    """Of each part, over all kinds."""
    by_kind: Mapping[Hashable, Array]
    precision: Array
    """The inverse of the timings' covariance."""
    weights: Array

    def effects(self, design: Array, logs: Array) -> Effects:
        """Returns the posterior of effects with a standard normal prior, by generalised least squares."""
        seen = np.flatnonzero(design.any(axis=0))
        weighted = design[:, seen].T @ self.precision
        inverse = np.linalg.inv(weighted @ design[:, seen] + np.eye(len(seen)))
        mean, covariance = np.zeros(design.shape[1]), np.eye(design.shape[1])
        mean[seen], covariance[np.ix_(seen, seen)] = inverse @ (weighted @ logs), inverse
        level = np.log(np.average(np.exp(logs - design @ mean), weights=self.weights)) if len(logs) else 0.0
        return Effects(mean, covariance, float(level), len(logs) - len(seen) + float(np.trace(inverse)))


def fit_noise(
    timings: Sequence[Timing], design: Array, logs: Array, start: Noise | None = None, steps: int = 12
) -> Noise:
    """Fits the noise by restricted maximum likelihood. `logs` are the timings' seconds per round."""
    apart = np.abs(np.subtract.outer(*[np.array([each.time for each in timings])] * 2))
    same_run, same_kind = (_equal([getattr(each, name) for each in timings]) for name in ("run", "kind"))
    parts = [same_run * same_kind * np.exp(-apart / seconds) for seconds in _KIND_SECONDS]
    parts += [same_run * np.exp(-apart / seconds) for seconds in _SHARED_SECONDS]
    weights, shares = np.array([each.weight for each in timings]), np.array([1, *[_USUAL_SHARE] * len(parts)])
    pooled, own = start.variances if start else _USUAL_NOISE**2 * shares, 1 / weights
    known = start.by_kind if start else {}
    variances = np.array([known.get(each.kind, pooled) for each in timings]).reshape(-1, len(shares)).T
    prior, of_kind = design @ design.T, slice(1 + len(_KIND_SECONDS))

    def covariance() -> Array:
        total: Array = np.diag(variances[0] * own) + sum(map(np.multiply, variances[1:], parts))
        return total

    for _ in range(steps if timings else 0):
        inverse = np.linalg.inv(covariance() + prior)
        pulls, diagonal = inverse @ logs, inverse.diagonal()
        squares = variances**2 * pulls * [own * pulls, *(part @ pulls for part in parts)]
        freedoms = variances * [diagonal * own, *(np.einsum("ij,ij->i", inverse, part) for part in parts)]
        usual = np.array([_USUAL_NOISE**2, *(pooled[0] * shares[1:])])
        # A timing that the others cannot explain gets the variance that would explain it.
        excess = (pulls / diagonal / _OUTLIER) ** 2 - (1 / diagonal - variances[0] * own)
        own = np.maximum(1 / weights, excess / variances[0])
        pooled = (squares.sum(axis=1) + _PRIOR_TIMINGS * usual) / (freedoms.sum(axis=1) + _PRIOR_TIMINGS)
        variances = np.repeat(pooled[:, None], len(timings), axis=1)
        sums = squares[of_kind] @ same_kind + _POOLED_TIMINGS * variances[of_kind]
        variances[of_kind] = sums / (freedoms[of_kind] @ same_kind + _POOLED_TIMINGS)
    by_kind = dict(zip((each.kind for each in timings), variances.T, strict=True))
    return Noise(pooled, by_kind, np.asarray(np.linalg.inv(covariance()), float), weights)


def _equal(values: Sequence[Hashable]) -> NDArray[np.bool_]:
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(each, len(numbers)) for each in values])
    return np.asarray(np.equal.outer(codes, codes))
