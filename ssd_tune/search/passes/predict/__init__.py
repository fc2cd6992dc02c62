"""The predict pass: joins the trace's tokens per round with a model of a round's seconds."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from ssd_runtime.speculation.trace import DraftTrace
from ssd_tune.measure.prompts import Prompts
from ssd_tune.results.evidence import INT8_SUFFIX
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.objective import Metrics
from ssd_tune.search.passes.predict.cost_model import Costs, fit_costs
from ssd_tune.search.passes.predict.geometric import assumed_trace
from ssd_tune.search.passes.predict.replay import Replayed, Replayer, accepts_as_traced
from ssd_tune.search.space import SearchSpace
from ssd_tune.search.study.history import TrialResult

_TRACE_ROUNDS = 60
"""Where the trace is only an estimate, it counts as this many of a trial's own rounds."""


@dataclass(frozen=True)
class Predictor:
    """Predicts speeds from what has been measured. Each `with_` method returns one that knows more."""

    prompts: Prompts
    random_weights: bool = False
    """Trials on random weights accept nothing, so only their times count."""
    traces: Mapping[str, Replayer] = field(default_factory=dict)
    fitted: Mapping[Deployment, Costs] = field(default_factory=dict)
    row_factors: Mapping[Deployment, Mapping[int, float]] = field(default_factory=dict)
    """Kernels work on blocks of rows, so some row counts cost more than a smooth curve says."""
    prefills: Mapping[tuple[Deployment, int], float] = field(default_factory=dict)

    def with_trace(self, draft: str, traces: Sequence[DraftTrace]) -> "Predictor":
        return replace(self, traces={**self.traces, draft: Replayer(traces)})

    def with_prefill(self, deployment: Deployment, concurrency: int, seconds: float) -> "Predictor":
        return replace(self, prefills={**self.prefills, (deployment, concurrency): seconds})

    def with_trials(self, deployment: Deployment, results: Sequence[TrialResult]) -> "Predictor":
        timed = [each for each in results if each.site == deployment.name and not each.failure]
        if not timed:
            return self
        others = {each: costs for each, costs in self.fitted.items() if each != deployment}
        costs = fit_costs(replace(self, fitted=others).costs(deployment), timed)
        misfits = defaultdict(list)
        for each in timed:
            modelled = costs.round_seconds(each.strategy, each.concurrency, each.hit_rate)
            misfits[_rows(each)].append(math.log(each.seconds_per_round / modelled))
        factors = {rows: math.exp(sum(logs) / (len(logs) + 1)) for rows, logs in misfits.items()}
        row_factors = {**self.row_factors, deployment: factors}
        return replace(self, fitted={**others, deployment: costs}, row_factors=row_factors)

    def replayer(self, deployment: Deployment) -> Replayer:
        """Returns a replayer of the draft's trace, else of its other precision's, else of an assumed one."""
        name = deployment.spec.draft.name if deployment.spec.draft else ""
        labels = (deployment.draft or "", name, name + INT8_SUFFIX)
        return next((self.traces[label] for label in labels if label in self.traces), None) or _assumed()

    def replay(self, candidate: Candidate) -> Replayed:
        return self.replayer(candidate.deployment).replay(candidate.strategy)

    def candidates(self, deployment: Deployment, concurrency: int, space: SearchSpace) -> list[Candidate]:
        """Lists every strategy that the deployment can run, on the space's first tiles."""
        fitted, modes = self.replayer(deployment).geometric, deployment.modes
        strategies = (space.strategy(point, *fitted) for point in space.points() if point["mode"] in modes)
        return [Candidate(deployment, each, concurrency, space.tiles[0]) for each in strategies]

    def tokens_per_round(self, candidate: Candidate) -> float:
        """Returns the tokens that a round yields: the trace's figure, or 1 on random weights."""
        return 1.0 if self.random_weights else self.replay(candidate).tokens_per_round

    def costs(self, deployment: Deployment) -> Costs:
        """Returns the deployment's fitted costs, or else its roofline, scaled like the most similar fit."""
        if deployment in self.fitted:
            return self.fitted[deployment]
        if not self.fitted:
            return Costs.roofline(deployment)
        similar = max(self.fitted, key=lambda other: _likeness(deployment, other))
        return Costs.roofline(deployment).scaled(self.fitted[similar], Costs.roofline(similar))

    def prefill_seconds(self, deployment: Deployment, concurrency: int) -> float:
        """Returns the time for a batch of typical prompts: as measured, or else as predicted."""
        if (deployment, concurrency) in self.prefills:
            return self.prefills[deployment, concurrency]
        tokens = sum(map(len, self.prompts.for_trial(concurrency, 1).prompts))
        return self.costs(deployment).target_pass(tokens)

    def predict(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        """Returns each candidate's tokens per second."""
        costs = {each: self.costs(each) for each in {candidate.deployment for candidate in candidates}}
        speeds = {}
        for each in candidates:
            replayed = self.replay(each)
            seconds = costs[each.deployment].round_seconds(each.strategy, each.concurrency, replayed.hit_rate)
            seconds *= self.row_factors.get(each.deployment, {}).get(_rows(each), 1.0)
            speeds[each] = each.concurrency * replayed.tokens_per_round / seconds
        return speeds

    def speed(self, candidate: Candidate) -> float:
        return self.predict([candidate])[candidate]

    def trial_speed(self, deployment: Deployment, result: TrialResult) -> float:
        """Returns a trial's tokens per second at the trace's acceptance and hit rate; 0 if it failed."""
        if result.failure:
            return 0.0
        strategy, batch, costs = result.strategy, result.concurrency, self.costs(deployment)
        replayed = self.replay(result.candidate(deployment))
        tokens_per_round, hit_rate = replayed.tokens_per_round, replayed.hit_rate
        if not self.random_weights and not accepts_as_traced(strategy, self.prompts.temperature):
            own = result.rounds / (result.rounds + _TRACE_ROUNDS)
            tokens_per_round += own * (result.tokens / result.rounds - tokens_per_round)
            hit_rate += own * (result.hit_rate - hit_rate)
        expected, met = (costs.round_seconds(strategy, batch, rate) for rate in (hit_rate, result.hit_rate))
        return batch * tokens_per_round / (result.seconds_per_round * (expected / met))

    def metrics(self, candidate: Candidate, speed: float) -> Metrics:
        """Estimates a candidate's latencies from its speed. The confirm pass measures them."""
        batch = candidate.concurrency
        ttft = self.prefill_seconds(candidate.deployment, batch)
        prefill = ttft / batch / self.prompts.max_tokens
        tpot = batch / speed + (batch - 1) * prefill
        return Metrics(speed, prefill, ttft, tpot, candidate.placement.devices)


@cache
def _assumed() -> Replayer:
    return Replayer(assumed_trace())


def _rows(timed: Candidate | TrialResult) -> int:
    return timed.concurrency * (timed.strategy.lookahead + 1)


def _likeness(deployment: Deployment, other: Deployment) -> tuple[bool, ...]:
    ours, theirs = deployment.placement, other.placement
    same_target = (ours.ranks, ours.target_cores) == (theirs.ranks, theirs.target_cores)
    same_draft = deployment.draft == other.draft
    return ours.target == theirs.target, ours.draft == theirs.draft, same_target, same_draft
