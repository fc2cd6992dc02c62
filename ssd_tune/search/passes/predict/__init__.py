"""The predict pass: joins the trace's tokens per round with the trials' seconds per round."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from statistics import fmean, median

import numpy as np

from ssd_runtime.policy import Strategy
from ssd_runtime.speculation.trace import DraftTrace
from ssd_tune.measure import Load, Sample
from ssd_tune.measure.clock import Array, Timing
from ssd_tune.measure.estimate import Estimates, prompt_influence, stratify
from ssd_tune.measure.sample import Proposed
from ssd_tune.measure.traffic import Arrivals
from ssd_tune.plan.rounds import RoundShape
from ssd_tune.results.evidence import INT8_SUFFIX
from ssd_tune.results.search_record import TileGain
from ssd_tune.search.candidates import Candidate, Deployment, Work
from ssd_tune.search.objective import Metrics
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.passes.predict.choices import Choices
from ssd_tune.search.passes.predict.cost_model import CostModel, RoundSeconds, Timed
from ssd_tune.search.passes.predict.geometric import assumed_trace
from ssd_tune.search.passes.predict.replay import Replayed, Replayer
from ssd_tune.search.passes.predict.replay_errors import ReplayErrors
from ssd_tune.search.space import SearchSpace
from ssd_tune.search.study.history import History, TrialResult

_LATEST_TRIALS = 700  # the fit's time grows with the cube of their number
_ENOUGH_REQUESTS = 1000
_DISTURBED_WEIGHT = 0.1


@dataclass(frozen=True)
class DraftReplay:
    replayer: Replayer
    numbers: Sequence[int]
    """Each output's prompt."""
    choices: Choices


@dataclass(frozen=True)
class Predictor:
    """Estimates speeds from what has been measured. Each `with_` method returns one that knows more."""

    problem: Problem
    drafts: Mapping[str, DraftReplay] = field(default_factory=dict)
    model: CostModel = field(default_factory=CostModel)
    trials: Mapping[Work, Sequence[TrialResult]] = field(default_factory=dict)
    """Those that succeeded."""
    prefills: Mapping[tuple[Deployment, int], tuple[float, ...]] = field(default_factory=dict)
    """By deployment and batch, the seconds that each token of a prompt has taken."""
    by_clock: Collection[Work] = frozenset()
    """The work whose whole requests disagreed with its short trials, and stand in their place."""

    def with_trace(self, draft: str, traces: Mapping[int, DraftTrace]) -> "Predictor":
        """Takes all of a draft's traces, by prompt. The first ones fix its choices, which trials refer to."""
        replayer, known = Replayer(list(traces.values())), self.drafts.get(draft)
        if not replayer.tokens:
            return self
        choices = known.choices if known else Choices(self.problem.space, replayer)
        return replace(self, drafts={**self.drafts, draft: DraftReplay(replayer, list(traces), choices)})

    def with_prefill(self, deployment: Deployment, load: Load, sample: Sample) -> "Predictor":
        each = max(request.first_token_seconds for request in sample.requests) / sum(map(len, load.prompts))
        key = deployment, load.concurrency
        return replace(self, prefills={**self.prefills, key: (*self.prefills.get(key, ()), each)})

    def with_tiles(self, deployment: Deployment, gains: Sequence[TileGain]) -> "Predictor":
        return replace(self, model=replace(self.model, tiles={**self.model.tiles, deployment: gains}))

    def with_trials(self, history: History) -> "Predictor":
        deployments, trials = {each.name: each for each in self.problem.deployments}, defaultdict(list)
        results = [each for each in history.results if each.site in deployments and not each.failure]
        pairs = [(each.candidate(deployments[each.site]), each) for each in results[-_LATEST_TRIALS:]]
        for candidate, result in pairs:
            trials[candidate.work].append(result)
        usual = {work: median(each.steps for each in found) for work, found in trials.items()}
        timed = [_timed(c, result, self.trial_shape(c, result), usual[c.work]) for c, result in pairs]
        return replace(self, model=self.model.fitted_to(timed), trials=dict(trials))

    def draft(self, deployment: Deployment) -> DraftReplay:
        """Returns the draft's trace, else its other precision's, else an assumed one. Lookup takes any."""
        model = deployment.draft_model
        labels = (deployment.draft or "", model, model + INT8_SUFFIX) if model else self.drafts
        found = next((self.drafts[label] for label in labels if label in self.drafts), None)
        return found or _assumed(self.problem.space)

    def replay(self, candidate: Candidate) -> Replayed:
        return self.draft(candidate.deployment).replayer.replay(candidate.strategy)

    def shape(self, candidate: Candidate) -> RoundShape:
        """Returns the mean round over the whole trace."""
        return self.replay(candidate).shape._replace(batch=candidate.concurrency)

    def trial_shape(self, candidate: Candidate, result: TrialResult) -> RoundShape:
        """Returns the mean round of a trial, whose few rounds have their own hits and sizes."""
        strategy = candidate.strategy
        if not strategy.varies:
            return RoundShape.of(strategy, candidate.concurrency, result.ready)
        shape = self._as_seen(strategy, self.shape(candidate), result.proposed)
        by_ngram = strategy.fallback == "ngram"  # the draft is then awaited only after a copy
        return shape._replace(ready=min(result.ready, shape.ready) if by_ngram else result.ready)

    def is_timed(self, candidate: Candidate) -> bool:
        return any(not each.whole for each in self.trials.get(candidate.work, ()))

    def estimate(self, candidates: Sequence[Candidate], own: bool = False) -> Estimates[Candidate]:
        """Returns the candidates' speeds. With `own`, a round's seconds come from that candidate's trials
        alone; without, the cost model pools them with its neighbours', and predicts the untimed."""
        candidates = list(dict.fromkeys(candidates))
        replays = [self.replay(each) for each in candidates]
        rounds = [
            (c, r.shape._replace(batch=c.concurrency)) for c, r in zip(candidates, replays, strict=True)
        ]
        whole = [each.work in self.by_clock for each in candidates]
        found = self.model.measured(rounds, whole) if own else self.model.predicted(rounds)
        tokens = np.log(
            [c.concurrency * r.tokens_per_round for c, r in zip(candidates, replays, strict=True)]
        )
        errors, covariance = self._replay_errors.of([each.strategy for each in candidates])
        errors += [self.whole_replay_error(c) if c.work in self.by_clock else 0 for c in candidates]
        shifts, influences = self._influences(candidates, replays, found)
        return Estimates(
            {each: row for row, each in enumerate(candidates)},
            tokens + shifts + errors,
            influences,
            found.logs,
            found.covariance + covariance,
            found.freedom,
        )

    def speed(self, candidate: Candidate) -> float:
        return self.estimate([candidate]).speed(candidate).value

    def trial_speed(self, candidate: Candidate, result: TrialResult) -> float:
        """Returns a trial's tokens per second, at the trace's tokens per round, hits and sizes."""
        luck = self._seconds(candidate, self.trial_shape(candidate, result)) / self.round_seconds(candidate)
        tokens = candidate.concurrency * self.replay(candidate).tokens_per_round
        return tokens * luck / result.seconds_per_round

    def round_seconds(self, candidate: Candidate, ready: float | None = None) -> float:
        """Returns the time of a mean round, or of one with this share ready."""
        shape = self.shape(candidate)
        return self._seconds(candidate, shape if ready is None else shape._replace(ready=ready))

    def _seconds(self, candidate: Candidate, shape: RoundShape) -> float:
        return float(self.model.costs(candidate.deployment).parts(shape).seconds)

    def replay_error(self, candidate: Candidate, load: Load, sample: Sample) -> float | None:
        """Returns the logarithm of a run's speed by its own rounds, over that by their replay."""
        draft, strategy = self.draft(candidate.deployment), candidate.strategy
        if not strategy.lookahead or not set(load.seeds) <= set(draft.numbers):
            return None
        pairs = zip(load.seeds, sample.requests, strict=False)
        replayed = draft.replayer.replay_starts(
            strategy, [(draft.numbers.index(n), r.tokens) for n, r in pairs]
        )
        if not (replayed and replayed.rounds and sample.rounds):
            return None
        shape = replayed.shape._replace(batch=candidate.concurrency)
        own = self._as_seen(strategy, shape, sample.proposed if strategy.varies else None)
        if strategy.fallback != "ngram":
            own = own._replace(ready=min(1.0, sample.cache_hits / sample.rounds + own.copied))
        ratio = self._seconds(candidate, shape) / self._seconds(candidate, own)
        return math.log(ratio * replayed.rounds / sample.rounds)

    def whole_replay_error(self, candidate: Candidate) -> float:
        """Returns the mean `replay_error` of its whole requests, beyond what the estimate allows for."""
        runs = [r for r in self.trials.get(candidate.work, ()) if r.whole and r.replay_error is not None]
        if not runs:
            return 0.0
        mean = fmean([each.replay_error or 0.0 for each in runs], [each.steps for each in runs])
        return mean - float(self._replay_errors.of([candidate.strategy])[0][0])

    def prefill_seconds(self, deployment: Deployment, batch: int) -> float:
        """Returns the time for a batch of typical prompts: as measured, or else scaled from one that was."""
        tokens = batch * self._prompt_tokens
        if measured := self.prefills.get((deployment, batch)):
            return tokens * median(measured)

        def predicted(each: Deployment) -> float:
            return float(self.model.costs(each).target_pass(tokens))

        others = [each for each, size in self.prefills if size == batch]
        errors = [self.prefill_seconds(each, batch) / predicted(each) for each in others]
        return predicted(deployment) * median(errors or [1.0])

    def metrics(self, candidate: Candidate, speed: float) -> Metrics:
        """Returns what a candidate does at best: a prompt read alone, and rounds with none beside them."""
        problem, devices = self.problem, candidate.placement.devices
        if not problem.objective.counts_prefill:
            return Metrics(speed, 0.0, 0.0, 0.0, devices)
        batch, (for_each_token, longest) = candidate.concurrency, self._unread_tokens
        token = self.prefill_seconds(candidate.deployment, batch) / batch / self._prompt_tokens
        is_reached = Arrivals(batch) in problem.loads or batch == problem.prompts.concurrency[0]
        return Metrics(speed, token * for_each_token, token * longest, is_reached * batch / speed, devices)

    def _influences(
        self, candidates: Sequence[Candidate], replays: Sequence[Replayed], found: RoundSeconds
    ) -> tuple[Array, Array]:
        """Returns how the mix of files and each traced prompt move each speed, by its tokens and hits."""
        traced = sorted({number for draft in self.drafts.values() for number in draft.numbers})
        influences, deployments = np.zeros((len(candidates), len(traced))), {c.deployment for c in candidates}
        columns = {each: np.searchsorted(traced, self.draft(each).numbers) for each in deployments}
        for row, (candidate, replayed) in enumerate(zip(candidates, replays, strict=True)):
            if len(own := columns[candidate.deployment]):
                tokens, rounds, ready = replayed.by_prompt
                by_hits = found.slopes[row] * (ready - replayed.ready * rounds) / max(1, replayed.rounds)
                influences[row, own] = prompt_influence(tokens, rounds) - by_hits
        strata = self.problem.prompts.strata
        return stratify(influences, [strata[each] for each in traced] if strata else [], strata)

    @cached_property
    def _replay_errors(self) -> ReplayErrors:
        return ReplayErrors(self.problem, [each for some in self.trials.values() for each in some])

    @cached_property
    def _prompt_tokens(self) -> float:
        return fmean(map(len, self.problem.prompts.numbered))

    @cached_property
    def _unread_tokens(self) -> tuple[float, float]:
        """A prompt's uncached tokens: for each token of output, and at the objective's percentile."""
        requests = self.problem.prompts.traffic.requests[:_ENOUGH_REQUESTS]
        unread = [each.prompt_tokens - each.shared for each in requests]
        share = sum(unread) / sum(each.max_tokens for each in requests)
        return share, float(np.percentile(unread, self.problem.objective.percentile))

    def _as_seen(self, strategy: Strategy, shape: RoundShape, seen: Proposed | None) -> RoundShape:
        """Returns a replay's shape with the proposals of a run.

        A proposal's size does not tell the draft's passes if it is a tree, or a grammar may have changed it.
        """
        if seen is None:
            return shape
        if (
            strategy.is_grown
            and seen.drafted_size
            and not (strategy.is_tree or self.problem.prompts.grammars)
        ):
            shape = shape._replace(passes=seen.drafted_size, draft_rows=seen.drafted_size)
        behind = seen.copied_tokens if strategy.uses_draft else 0.0
        return shape._replace(
            size=seen.size, variance=seen.variance, copied=seen.copied, copied_tokens=behind
        )


def _timed(candidate: Candidate, result: TrialResult, shape: RoundShape, usual_steps: float) -> Timed:
    weight = result.steps / usual_steps * (_DISTURBED_WEIGHT if result.disturbance else 1)
    middle = result.seconds - result.steps * result.seconds_per_round / 2
    timing = Timing(middle, (candidate.placement, candidate.strategy.mode), weight, result.search)
    return Timed(candidate, shape, math.log(result.seconds_per_round), timing, result.whole)


@cache
def _assumed(space: SearchSpace) -> DraftReplay:
    replayer = Replayer(assumed_trace())
    return DraftReplay(replayer, (), Choices(space, replayer))
