"""Fits the factors of `StepTimes` to the steps that real runs took."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ssd_tune.measure import Load, Sample
from ssd_tune.measure.clock import Array
from ssd_tune.measure.steps import TimedStep
from ssd_tune.search.candidates import CandidateConfig
from ssd_tune.search.passes.predict import Predictor
from ssd_tune.search.passes.predict.steps import Factors, Steps
from ssd_tune.simulation import Costs, Work

_PRIORS: Factors = {
    "machine": 0.1,  # of every time
    "drift": 0.1,  # the same, but only of these runs: the trials saw the machine over a longer time
    "batch": 0.1,  # of a round's, for each fourfold of its requests
    "prefill": 0.3,  # of what prompts add to a pass
    "mixed": 0.1,  # of a round's, in a pass that reads prompts too
    "prompt row": 0.5,
    "attention": 1.5,
    "draft": 0.5,
}
_PLACEMENT_PRIOR = 0.2  # of a prompt's row on one placement
_RUN_ERROR, _DRIFT_SECONDS = 0.08, 3.0  # the machine's drift, which all steps of so short a run share
_MODEL_ERROR, _STEP_ERROR = 0.03, 0.15  # of any number of like steps, and of one alone
_NUDGE, _ITERATIONS = 0.05, 4


@dataclass(frozen=True)
class Observed:
    """A real run that began with an empty prefix cache."""

    config: CandidateConfig
    load: Load
    sample: Sample


def fit_factors(predictor: Predictor, runs: Sequence[Observed], start: Factors) -> Factors:
    """Returns the likeliest factors, by Gauss-Newton steps from `start`."""
    priors = dict(_PRIORS)
    priors.update((each.config.deployment.ar_placement, _PLACEMENT_PRIOR) for each in runs)
    spreads, found = np.array(list(priors.values())), np.array([start.get(name, 0.0) for name in priors])
    compared = [_Run(predictor, each) for each in runs if each.sample.steps]

    def misfit(values: Array) -> Array:
        factors = dict(zip(priors, values.tolist(), strict=True))
        return np.concatenate([values / spreads, *(each.misfit(factors) for each in compared)])

    for _ in range(_ITERATIONS):
        now = misfit(found)
        slopes = np.array([(misfit(found + nudge) - now) / _NUDGE for nudge in _NUDGE * np.eye(len(found))])
        found -= np.linalg.lstsq(slopes.T, now, rcond=None)[0]
    return dict(zip(priors, found.tolist(), strict=True))


class _Run:
    """Compares a run's time with the model's, for each group of steps of about one size."""

    def __init__(self, predictor: Predictor, run: Observed) -> None:
        self._config, self._timed = run.config, run.sample.steps
        self._steps = Steps(predictor, run.config)
        sizes = [(s.batch, s.proposals, s.tokens, s.draft_tokens, int(s.position)) for s in self._timed]
        groups = np.unique(np.frexp(sizes)[1], axis=0, return_inverse=True)[1].ravel()  # by powers of two
        self._counts = np.eye(groups.max() + 1)[groups].T * [each.count for each in self._timed]
        self._seconds = self._counts @ [each.seconds for each in self._timed]
        shared = _RUN_ERROR**2 / max(1.0, self._seconds.sum() / _DRIFT_SECONDS) ** 0.5
        covariance = shared + np.diag(_MODEL_ERROR**2 + _STEP_ERROR**2 / self._counts.sum(axis=1))
        covariance *= 10 if run.sample.disturbance else 1
        self._whitening = np.linalg.inv(np.linalg.cholesky(covariance))

    def misfit(self, factors: Factors) -> Array:
        costs = self._steps.server(self._config, factors, ()).costs
        predicted = self._counts @ [self._predicted(costs, each) for each in self._timed]
        return np.asarray(self._whitening @ (np.log(predicted / self._seconds) + factors["drift"]))

    def _predicted(self, costs: Costs, step: TimedStep) -> float:
        strategy = self._config.policy.entries[step.entry].strategy
        # A mean round of lookup counts the requests for which it finds no match.
        speculating = step.proposals if strategy.uses_draft or not strategy.lookahead else step.batch
        chunks = (_chunk(step.tokens, step.position),) if step.tokens else ()
        seconds = costs.step_seconds(Work(strategy, step.batch, speculating, 0, chunks))
        if step.draft_tokens and not self._config.placement.draft_is_worker:
            seconds += costs.draft_prefill_seconds(*_chunk(step.draft_tokens, step.draft_position))
        return seconds


def _chunk(tokens: int, position: float) -> tuple[int, int]:
    """Returns the start and end of so many tokens around this mean position."""
    start = round(position - tokens / 2)
    return start, start + tokens
