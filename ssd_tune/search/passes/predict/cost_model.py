"""The seconds that a deployment's passes take: the roofline at first, then fitted to its trials."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from ssd_tune.plan.rounds import RoundModel
from ssd_tune.search.candidates import Deployment, ForwardCost
from ssd_tune.search.study.history import TrialResult

_TRIAL_NOISE = 0.04
_PRIOR_SPREAD = 0.7  # both in natural logarithms


@dataclass(frozen=True)
class Costs(RoundModel):
    """A pass takes a soft maximum of `stream` and `rows * multiply`, plus `rows * extra`."""

    target_stream: float
    target_multiply: float
    target_extra: float
    draft_stream: float
    draft_multiply: float
    draft_extra: float
    contention: float

    @classmethod
    def roofline(cls, deployment: Deployment) -> "Costs":
        def terms(cost: ForwardCost) -> tuple[float, float, float]:
            return cost.stream_seconds, cost.row_seconds, cost.row_seconds / 5

        target = deployment.target_cost
        return cls(*terms(target), *terms(deployment.draft_cost or target), contention=0.05)

    def target_pass(self, rows: float) -> float:
        return _soft_max(self.target_stream, rows * self.target_multiply) + rows * self.target_extra

    def draft_pass(self, rows: float) -> float:
        return _soft_max(self.draft_stream, rows * self.draft_multiply) + rows * self.draft_extra

    def scaled(self, fitted: "Costs", prior: "Costs") -> "Costs":
        """Returns these costs, corrected as `prior` had to be on a similar deployment."""
        return Costs(*(np.array(astuple(self)) * astuple(fitted) / astuple(prior)).tolist())


def _soft_max(first: float, second: float) -> float:
    return math.sqrt(math.hypot(first**2, second**2))


def fit_costs(prior: Costs, trials: Sequence[TrialResult]) -> Costs:
    """Fits costs by robust least squares on logarithms. Terms that no trial bears on stay at the prior."""
    measured = np.log([each.seconds_per_round for each in trials])

    def errors(costs: Costs) -> NDArray[np.float64]:
        return np.log([costs.round_seconds(t.strategy, t.concurrency, t.hit_rate) for t in trials]) - measured

    def miss_over_hit(costs: Costs, trial: TrialResult) -> float:
        miss, hit = (costs.round_seconds(trial.strategy, trial.concurrency, rate) for rate in (0, 1))
        return miss / hit

    centre = np.log(astuple(prior))
    centre[:-1] -= np.median(errors(prior))  # a machine that is simply slower says nothing against a term

    # Within one trial, the ratio of a miss to a hit tells what drafting costs, whatever the machine's drift.
    ratios = []
    for trial in trials:
        hit, miss = trial.hit_and_miss_seconds or (0.0, 0.0)
        if hit and miss:
            ratios.append((trial, miss / hit))

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        costs = Costs(*np.exp(logs).tolist())
        misses = [miss_over_hit(costs, trial) / ratio for trial, ratio in ratios]
        misfit = np.concatenate([errors(costs), np.log(misses)]) / _TRIAL_NOISE
        return np.concatenate([misfit, (logs - centre) / _PRIOR_SPREAD])

    found = least_squares(residuals, centre, loss="soft_l1", bounds=(centre - 9, centre + 9), max_nfev=25)
    return Costs(*np.exp(found.x).tolist())
