"""Runs trials: times a candidate, stores the result whatever it is, and refits the predictor."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from ssd_runtime.speculation.trace import DraftTrace
from ssd_tune.measure import Sample
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.passes.predict import Predictor
from ssd_tune.search.resources import Resources
from ssd_tune.search.runner import RunFailed
from ssd_tune.search.study.history import History, TrialResult

_FEWEST_ROUNDS, _MOST_ROUNDS = 6, 48


class Trials:
    def __init__(self, problem: Problem, resources: Resources) -> None:
        self.problem, self.resources = problem, resources
        self.predictor = Predictor(problem.prompts, problem.random_weights)
        self.disturbances: list[str] = []
        self._warm: tuple[Deployment, int] | None = None
        self._was_disturbed = False

    @property
    def history(self) -> History:
        return self.resources.studies.history

    def add_trace(self, draft: str, traces: Sequence[DraftTrace]) -> None:
        self.predictor = self.predictor.with_trace(draft, traces)

    def refit(self, deployment: Deployment) -> None:
        self.predictor = self.predictor.with_trials(deployment, self.history.results)

    def speeds(self, deployment: Deployment, concurrency: int) -> dict[Candidate, float]:
        """Returns the mean tokens per second of each candidate that has been timed and has never failed."""
        found = defaultdict(list)
        for result in self.history.on(deployment, concurrency):
            found[result.candidate(deployment)].append(self.predictor.trial_speed(deployment, result))
        return {candidate: fmean(speeds) for candidate, speeds in found.items() if all(speeds)}

    def run(self, candidate: Candidate, seconds: float) -> float:
        """Returns the tokens per second from about `seconds` of decoding; 0 if the trial failed."""
        deployment = candidate.deployment

        def measure() -> tuple[TrialResult, float]:
            result = TrialResult.of(candidate, self.predictor.speed(candidate))
            try:
                result = result.timed(self._sample(candidate, seconds))
            except RunFailed as error:
                self._warm = None
                result = result.failed(error)
            result = replace(result, seconds=self.resources.budget.elapsed)
            return result, self.predictor.trial_speed(deployment, result)

        result = self.resources.studies.run(candidate, measure)
        self.refit(deployment)
        speed = self.predictor.trial_speed(deployment, result)
        self.resources.progress.add_trial(candidate, speed)
        return speed

    def _sample(self, candidate: Candidate, seconds: float) -> Sample:
        self._warm_up(candidate)
        predictor, batch, runner = self.predictor, candidate.concurrency, self.resources.runner
        rounds = seconds * predictor.speed(candidate) / (batch * predictor.replay(candidate).tokens_per_round)
        # Requests join the batch over several steps, and only the time when all have joined counts.
        rounds = min(max(rounds, _FEWEST_ROUNDS), _MOST_ROUNDS) + batch // 8
        tokens = 1 + math.ceil(rounds * predictor.tokens_per_round(candidate))
        load = self.problem.prompts.for_trial(batch, tokens)
        room = candidate.deployment.spec.capacity.max_context - max(map(len, load.prompts))
        load = replace(load, max_tokens=min(load.max_tokens, room))
        sample = runner.run(candidate, load)
        if sample.disturbance and not self._was_disturbed:  # the disturbance may be over already
            sample = runner.run(candidate, load)
        self._was_disturbed = sample.disturbance is not None
        if sample.disturbance:
            self.disturbances.append(sample.disturbance)
        return sample

    def _warm_up(self, candidate: Candidate) -> None:
        """Fills the prefix caches, so that trials spend their time decoding, and times that prefill."""
        deployment, batch = candidate.deployment, candidate.concurrency
        if self._warm == (deployment, batch):
            return
        sample = self.resources.runner.run(candidate, self.problem.prompts.for_trial(batch, 2, cold=True))
        seconds = max(each.first_token_seconds for each in sample.requests)
        self.predictor = self.predictor.with_prefill(deployment, batch, seconds)
        draft_is_cold = deployment.draft and not candidate.strategy.lookahead
        self._warm = None if draft_is_cold else (deployment, batch)
