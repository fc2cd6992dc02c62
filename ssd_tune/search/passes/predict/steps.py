"""The time of any step of a config, for the simulator: rounds at every batch size, and reading prompts.

Rounds come from the trials. The rest is the cost model's, times factors that are fitted so that the simulator
repeats the real runs: its times to the first token, and from there to the last.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ssd_runtime.policy import Strategy
from ssd_runtime.steps.sizes import bucket
from ssd_tune.measure import Load, RequestTiming, Sample
from ssd_tune.measure.clock import Array
from ssd_tune.search.candidates import CandidateConfig
from ssd_tune.search.passes.predict import Predictor
from ssd_tune.simulation import Server, Work
from ssd_tune.workloads.simulating import Script

Factors = Mapping[Hashable, float]
"""Logarithms, by name."""
_PRIORS: Factors = {
    "machine": 0.1,  # of every time
    "batch": 0.1,  # of a round's, for each fourfold of its requests
    "prefill": 0.3,  # of what prompts add to a pass
    "mixed": 0.3,  # of a round's, in a pass that reads prompts too
    "prompt row": 0.5,
    "attention": 1.5,
    "draft": 0.5,
}
_PLACEMENT_PRIOR = 0.2  # of a prompt's row on one placement
_ATTENTION = 1e-4  # what each earlier token adds to a prompt's row, before the fit
_RUN_ERROR, _ROUND_SPREAD = 0.08, 0.6  # of a short run's times; of one round's tokens
_NUDGE, _STEPS = 0.1, 3
_COMPARED = 40  # requests of a run
_ANY_ROWS = 2**30
_PLAIN = Strategy("ar")


@dataclass(frozen=True)
class Observed:
    """A real run that began with an empty prefix cache."""

    config: CandidateConfig
    load: Load
    sample: Sample


@dataclass(frozen=True)
class _Rounds:
    seconds: Sequence[float]
    """By batch size."""
    rows: float
    """Of one request."""
    tokens: Mapping[int, float]
    """A round's, by traced prompt."""


class Steps:
    """One config's rounds."""

    def __init__(self, predictor: Predictor, config: CandidateConfig) -> None:
        self.config, self.costs = config, predictor.model.costs(config.deployment)
        timed = [each for each in config.candidates if predictor.is_timed(each)]
        own = predictor.estimate(timed, own=True) if timed else None
        # How much longer than the cost model's round each timed one is.
        excess = {
            each: math.log(each.concurrency * predictor.replay(each).tokens_per_round)
            - own.speed(each).log
            - math.log(self.costs.parts(predictor.shape(each)).seconds)
            for each in timed
            if own
        }
        sizes = np.arange(1, config.deployment.spec.capacity.max_batch + 1)
        self.rounds: dict[Strategy, _Rounds] = {}
        for strategy in {_PLAIN, *(each.strategy for each in config.candidates)}:
            replayed = predictor.replay(
                replace(config.candidates[0], deployment=config.deployment, strategy=strategy)
            )
            seconds = self.costs.parts(replayed.shape._replace(batch=sizes)).seconds
            if known := [each for each in timed if each.strategy == strategy] or timed:
                at = np.log([each.concurrency for each in known])
                seconds = seconds * np.exp(np.interp(np.log(sizes), at, [excess[each] for each in known]))
            tokens, rounds, _ = replayed.by_prompt
            numbers = predictor.draft(config.deployment).numbers
            means = {
                n: t / r for n, t, r in zip(numbers, tokens.tolist(), rounds.tolist(), strict=False) if r
            }
            by_prompt = means or {0: replayed.tokens_per_round}
            self.rounds[strategy] = _Rounds(
                [0.0, *seconds.tolist()], 1 + float(replayed.shape.size), by_prompt
            )

    def server(self, config: CandidateConfig, factors: Factors, prompts: Sequence[int]) -> Server:
        """`config` has this one's candidates. `prompts` has the number of each request's prompt."""
        times = StepTimes(self, {name: math.exp(value) for name, value in factors.items()}, prompts)
        return Server(config.capacity, config.policy, times, config.placement.draft_is_worker)


@dataclass(frozen=True)
class StepTimes:
    steps: Steps
    factors: Mapping[Hashable, float]
    prompts: Sequence[int]
    _passes: dict[float, float] = field(default_factory=lambda: {0: 0.0})

    def step_seconds(self, work: Work) -> float:
        count = work.speculating or work.batch
        rounds = self.steps.rounds[work.strategy if work.speculating else _PLAIN]
        rows = count * rounds.rows + work.batch - count
        seconds = rounds.seconds[count] + self._pass(rows) - self._pass(count * rounds.rows)
        seconds *= math.pow(self._factor("batch"), math.log(work.batch or 1, 4))
        if tokens := work.prefill_tokens:
            seconds *= self._factor("mixed")
            padded = bucket(round(rows) + tokens, _ANY_ROWS) - round(rows)
            earlier = sum((end - start) * (start + end) / 2 for start, end in work.chunks)
            more = self._prompt_row * (padded + _ATTENTION * self._factor("attention") * earlier)
            seconds += self._factor("prefill") * (
                self._pass(round(rows + more, 1)) - self._pass(round(rows, 1))
            )
        return self._factor("machine") * seconds

    def draft_prefill_seconds(self, start: int, end: int) -> float:
        rows = (end - start) * (1 + _ATTENTION * self._factor("attention") * (start + end) / 2)
        return self._factor("machine") * self._factor("draft") * float(self.steps.costs.draft_pass(rows))

    def round_tokens(self, strategy: Strategy, request: int) -> float:
        """A prompt that was not traced borrows from one that was."""
        tokens, number = self.steps.rounds[strategy].tokens, self.prompts[request]
        return max(1.0, tokens[number] if number in tokens else self._traced[strategy][number % len(tokens)])

    @cached_property
    def _traced(self) -> dict[Strategy, list[float]]:
        return {strategy: list(each.tokens.values()) for strategy, each in self.steps.rounds.items()}

    @cached_property
    def _prompt_row(self) -> float:
        """What a prompt's row costs beside a verify's, which also runs the head and the sampler."""
        return self._factor("prompt row") * self._factor(self.steps.config.deployment.ar_placement)

    def _factor(self, name: Hashable) -> float:
        return self.factors.get(name, 1.0)

    def _pass(self, rows: float) -> float:
        if rows not in self._passes:
            self._passes[rows] = float(self.steps.costs.target_pass(rows))
        return self._passes[rows]


def fit_factors(predictor: Predictor, runs: Sequence[Observed], start: Factors) -> Factors:
    """Returns the factors under which the simulator comes nearest to these runs, by Gauss-Newton steps."""
    priors = dict(_PRIORS)
    priors.update((each.config.deployment.ar_placement, _PLACEMENT_PRIOR) for each in runs)
    spreads, found = np.array(list(priors.values())), np.array([start.get(name, 0.0) for name in priors])
    replays = [_Replay(predictor, each) for each in runs if any(r.tokens for r in each.sample.requests)]

    def misfit(values: Array) -> Array:
        factors = dict(zip(priors, values.tolist(), strict=True))
        return np.concatenate([values / spreads, *(each.misfit(factors) for each in replays)])

    now = misfit(found)  # in logarithms the slopes hardly change, so they are found once
    slopes = np.array([(misfit(found + nudge) - now) / _NUDGE for nudge in _NUDGE * np.eye(len(found))]).T
    for step in range(_STEPS):
        now = misfit(found) if step else now
        found -= np.linalg.lstsq(slopes, now, rcond=None)[0]
    return dict(zip(priors, found.tolist(), strict=True))


class _Replay:
    """Repeats the start of a real run. A batch more is simulated than is compared, as it slows the rest."""

    def __init__(self, predictor: Predictor, run: Observed) -> None:
        self._config, load = run.config, run.load
        self._steps, self._clients = Steps(predictor, run.config), None if load.times else load.concurrency
        batch = self._clients or run.config.capacity.max_batch
        answered = [(n, each) for n, each in enumerate(run.sample.requests) if each.tokens]
        real = [each for _, each in answered[: max(_COMPARED, 3 * batch)]]
        script = Script.of_run(load, run.sample, run.config.capacity.page_size)
        self._script = replace(script, requests=script.requests[: len(real) + batch])
        self._prompts = [0] * len(script.first(self._clients))
        self._prompts += [load.seeds[n] if load.seeds else 0 for n, _ in answered]
        self._real = _times(real)
        # A disturbed run counts for a tenth, and a long one for more.
        error = _RUN_ERROR * (10**0.5 if run.sample.disturbance else 1) / max(1, len(real) / 4) ** 0.25
        luck = _ROUND_SPREAD * (run.config.mode != "ar") / max(1, sum(each.rounds for each in real)) ** 0.5
        self._errors = np.array([*[error * len(real) ** 0.5] * len(real), math.hypot(error, luck)])

    def misfit(self, factors: Factors) -> Array:
        server = self._steps.server(self._config, factors, self._prompts)
        found = self._script.run(server, self._clients).requests[: len(self._real) - 1]
        return np.asarray((_times(found) - self._real) / self._errors)


def _times(requests: Sequence[RequestTiming]) -> Array:
    """Returns the logarithms of the times to the first token, sorted, and of the time spent decoding."""
    firsts = sorted(each.first_token_seconds for each in requests)
    return np.log(np.maximum([*firsts, sum(each.decode_seconds for each in requests)], 1e-9))
