"""Turns the benchmark's samples into each finalist's speed and score."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean, geometric_mean, harmonic_mean

from ssd_tune.measure import Percentiles, Speed, summarize
from ssd_tune.measure.statistics import interval_around, percentile, pooled_speed
from ssd_tune.search.candidates import Candidate
from ssd_tune.search.objective import Metrics, Objective, Score
from ssd_tune.search.passes.confirm.benchmark import InterleavedBenchmark
from ssd_tune.search.passes.predict import Predictor
from ssd_tune.search.passes.predict.replay import accepts_as_traced
from ssd_tune.search.study.history import TrialResult

_TRIALS_WEIGHT = 0.4


@dataclass(frozen=True)
class Scorer:
    benchmark: InterleavedBenchmark
    predictor: Predictor
    objective: Objective
    trial_speeds: Mapping[Candidate, float]

    def speed(self, candidate: Candidate) -> Speed:
        """Returns the candidate's measured speed, with the TTFT of its deployment's cold prefills."""
        speed = summarize(self.benchmark.kept(candidate))
        # Prefills were timed with the draft at work, so they do not hold for AR.
        if self.objective.has_limits or (candidate.deployment.draft and not candidate.strategy.lookahead):
            return speed
        waits = [wait for round_ in self._waits(candidate) for wait in round_]
        return replace(speed, ttft=Percentiles.of(waits))

    def score(self, candidate: Candidate) -> Score:
        requests = [each for sample in self.benchmark.kept(candidate) for each in sample.requests]
        waits = self._waits(candidate)
        prefill = fmean(map(max, waits)) / candidate.concurrency / self.predictor.prompts.max_tokens
        ttft = percentile([wait for round_ in waits for wait in round_], self.objective.percentile)
        tpot = percentile([each.seconds_per_token or 0.0 for each in requests], self.objective.percentile)
        speed = self._expected_speed(candidate)
        return self.objective.score(Metrics(speed, prefill, ttft, tpot, candidate.placement.devices))

    def unsure(self, first: Candidate, second: Candidate) -> bool:
        """Tells whether the interval of the two candidates' ratio holds 1."""
        pairs = zip(self._adjusted_speeds(first), self._adjusted_speeds(second), strict=False)
        logs = [math.log(ours / theirs) for ours, theirs in pairs]
        ratio = interval_around(math.exp(fmean(logs or [0])), logs)
        return ratio.low is None or ratio.high is None or ratio.low <= 1 <= ratio.high

    def _waits(self, candidate: Candidate) -> list[list[float]]:
        """Returns each round's times to first token, on an empty prefix cache."""
        prefills = self.benchmark.prefills.get((candidate.deployment, candidate.concurrency))
        samples = prefills or self.benchmark.kept(candidate)
        return [[each.first_token_seconds for each in sample.requests] for sample in samples]

    def _expected_speed(self, candidate: Candidate) -> float:
        """Returns the adjusted speed, blended with the trials'; the wall-clock speed if AR was as fast."""
        benchmark, batch = self.benchmark, candidate.concurrency
        timed = pooled_speed(benchmark.kept(candidate))
        plain = [c for c in benchmark.samples if c.concurrency == batch and c.strategy.mode == "ar"]
        if timed <= max((pooled_speed(benchmark.kept(each)) for each in plain), default=0):
            return timed
        adjusted = harmonic_mean(self._adjusted_speeds(candidate))
        if candidate not in self.trial_speeds:
            return adjusted
        # Trials cannot compare deployments, but they count among the candidates of one deployment and mode.
        kind = (candidate.deployment, batch, candidate.strategy.mode)
        peers = [c for c in self.trial_speeds if (c.deployment, c.concurrency, c.strategy.mode) == kind]
        speeds = {each: self._adjusted_speeds(each) for each in peers}
        ratios = [harmonic_mean(speeds[each]) / self.trial_speeds[each] for each in peers if speeds[each]]
        shift = geometric_mean(ratios)
        return adjusted + _TRIALS_WEIGHT * (shift * self.trial_speeds[candidate] - adjusted)

    def _adjusted_speeds(self, candidate: Candidate) -> list[float]:
        """Returns each round's speed, at the acceptance of these prompts and the trace together.

        On a few prompts alone, luck in acceptance outweighs the gap between neighbouring draft lengths.
        """
        samples = self.benchmark.kept(candidate)
        results = [TrialResult.of(candidate).timed(each) for each in samples if each.decode_rounds]
        if not accepts_as_traced(candidate.strategy, self.predictor.prompts.temperature):
            return [each.raw for each in results]
        traced = self.predictor.replay(candidate)
        tokens, rounds = sum(each.tokens for each in results), sum(each.rounds for each in results)
        pooled = (traced.tokens + tokens) / max(1, traced.rounds + rounds) / traced.tokens_per_round
        return [pooled * self.predictor.trial_speed(candidate.deployment, each) for each in results]
