"""The time of any step of a config, for the simulator: rounds at every batch size, and reading prompts.

Rounds come from the trials. The rest is the cost model's, times factors that `step_fit` finds.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ssd_runtime.policy import Strategy
from ssd_runtime.steps.sizes import bucket
from ssd_tune.search.candidates import CandidateConfig
from ssd_tune.search.passes.predict import Predictor
from ssd_tune.simulation import Server, Work

Factors = Mapping[Hashable, float]
"""Logarithms, by name."""
_ATTENTION = 1e-4  # what each earlier token adds to a prompt's row, before the fit
_ANY_ROWS = 2**30
_PLAIN = Strategy("ar")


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
