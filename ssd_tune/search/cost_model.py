"""The seconds that a round takes on one site: the roofline at first, then fitted to the site's trials."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from ssd_tune.search.site import PassCost, Setup, Site

_TRIAL_NOISE = 0.04
_PRIOR_SPREAD = 0.7  # both in natural logarithms


@dataclass(frozen=True)
class RoundParts:
    verify: float
    drafting: float
    """The K passes that SD runs before each verify, and SSD after a miss."""
    branches: float
    """SSD's work beside the verify."""


@dataclass(frozen=True)
class Costs:
    """A pass takes a soft maximum of `stream` and `rows * multiply`, plus `rows * extra`."""

    target_stream: float
    target_multiply: float
    target_extra: float
    draft_stream: float
    draft_multiply: float
    draft_extra: float
    contention: float
    """How much longer both passes take while they overlap."""

    @classmethod
    def roofline(cls, site: Site) -> "Costs":
        def terms(cost: PassCost) -> tuple[float, float, float]:
            return cost.stream_seconds, cost.row_seconds, cost.row_seconds / 5

        return cls(*terms(site.target_cost), *terms(site.draft_cost or site.target_cost), contention=0.05)

    def target_pass(self, rows: float) -> float:
        return _soft_max(self.target_stream, rows * self.target_multiply) + rows * self.target_extra

    def draft_pass(self, rows: float) -> float:
        return _soft_max(self.draft_stream, rows * self.draft_multiply) + rows * self.draft_extra

    def parts(self, setup: Setup) -> RoundParts:
        batch, length, budget = setup.concurrency, setup.strategy.lookahead, setup.strategy.branches
        verify, drafting = self.target_pass(batch * (length + 1)), length * self.draft_pass(batch)
        if not budget:
            return RoundParts(verify, drafting, 0.0)
        branches = self.draft_pass(batch * (length + 1)) + length * self.draft_pass(batch * budget)
        slowed = self.contention * min(verify, branches)
        return RoundParts(verify + slowed, drafting, branches + slowed)

    def round_seconds(self, setup: Setup, hit_rate: float) -> float:
        parts, strategy, batch = self.parts(setup), setup.strategy, setup.concurrency
        if strategy.mode != "ssd":
            return parts.verify + parts.drafting
        stalled = 1 - hit_rate**batch  # one miss stalls the whole batch
        redraft = 0.0
        if stalled and strategy.fallback == "draft":
            redraft = stalled * strategy.draft_length * self.draft_pass(batch * (1 - hit_rate) / stalled)
        return max(parts.verify, parts.branches) + redraft

    def scaled(self, fitted: "Costs", prior: "Costs") -> "Costs":
        """These costs, corrected as `prior` had to be on a similar site."""
        return Costs(*(np.array(astuple(self)) * astuple(fitted) / astuple(prior)).tolist())


def _soft_max(first: float, second: float) -> float:
    return math.sqrt(math.hypot(first**2, second**2))


@dataclass(frozen=True)
class Timing:
    setup: Setup
    hit_rate: float
    seconds_per_round: float
    hit_and_miss_seconds: tuple[float, float] | None = None


def fit_costs(prior: Costs, timings: Sequence[Timing]) -> Costs:
    """Robust least squares on logarithms. Terms that the trials say nothing about stay at the prior."""
    if not timings:
        return prior
    measured = np.log([timing.seconds_per_round for timing in timings])

    def errors(costs: Costs) -> NDArray[np.float64]:
        return np.log([costs.round_seconds(timing.setup, timing.hit_rate) for timing in timings]) - measured

    centre = np.log(astuple(prior))
    centre[:-1] -= np.median(errors(prior))  # a machine that is simply slower says nothing against a term

    # Within one trial, the ratio of a miss to a hit tells what drafting costs, whatever the machine's drift.
    ratios = [(t.setup, pair[1] / pair[0]) for t in timings if (pair := t.hit_and_miss_seconds) and all(pair)]

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        costs = Costs(*np.exp(logs).tolist())
        misses = [costs.round_seconds(s, 0) / costs.round_seconds(s, 1) / ratio for s, ratio in ratios]
        misfit = np.concatenate([errors(costs), np.log(misses)]) / _TRIAL_NOISE
        return np.concatenate([misfit, (logs - centre) / _PRIOR_SPREAD])

    found = least_squares(residuals, centre, loss="soft_l1", bounds=(centre - 9, centre + 9), max_nfev=25)
    return Costs(*np.exp(found.x).tolist())
