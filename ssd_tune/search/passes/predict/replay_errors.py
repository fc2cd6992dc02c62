"""How far an inexact replay is from the runtime, as the trials have shown it."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ssd_runtime.policy import Strategy
from ssd_tune.measure.clock import Array
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.passes.predict.replay import is_exact
from ssd_tune.search.study.history import TrialResult

_PRIOR_ERROR = 0.03  # of an inexact replay, before any trial has checked it


class ReplayErrors:
    """Pools the trials' `replay_error` over the strategies whose replay errs alike."""

    def __init__(self, problem: Problem, trials: Sequence[TrialResult]) -> None:
        self._problem, found = problem, defaultdict(list)
        for each in trials:
            if each.replay_error is not None:
                kind = self._kind(each.candidate(problem.deployments[0]).strategy)
                found[kind].append((each.replay_error, each.steps))
        self._by_kind = {kind: _pooled(*np.array(some).T) for kind, some in found.items()} | {
            None: (0.0, 0.0)
        }

    def of(self, strategies: Sequence[Strategy]) -> tuple[Array, Array]:
        """Returns what to add to the logarithm of each one's speed, and the covariance of those sums."""
        kinds = list(map(self._kind, strategies))
        means, errors = np.array([self._by_kind.get(kind, (0.0, _PRIOR_ERROR)) for kind in kinds]).T
        numbers = [kinds.index(kind) for kind in kinds]
        return means, np.equal.outer(numbers, numbers) * np.outer(errors, errors)

    def _kind(self, strategy: Strategy) -> tuple[object, ...] | None:
        """Returns None if the replay is exact, in its rows too."""
        prompts = self._problem.prompts
        is_cut = strategy.varies and bool(prompts.grammars)  # a grammar changes its rows
        is_known = is_exact(strategy, prompts.temperature) and not (strategy.is_grown or is_cut)
        if is_known or self._problem.acceptance is not None:
            return None
        guesses = strategy.fan_out == "adaptive", strategy.fallback
        proposals = strategy.is_grown, strategy.is_tree, is_cut and strategy.proposer
        return strategy.mode, *guesses, strategy.acceptance, strategy.saguaro_c, *proposals


def _pooled(errors: Array, steps: Array) -> tuple[float, float]:
    """Returns the mean by steps, and its standard error. No error at all counts as one more trial."""
    weights = steps / (steps.sum() + steps.mean())
    mean, prior = float(weights @ errors), _PRIOR_ERROR * (1 - weights.sum()) ** 0.5
    return mean, math.hypot(np.linalg.norm(weights * (errors - mean)), prior)
