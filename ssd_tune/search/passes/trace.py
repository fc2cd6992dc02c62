"""The trace pass: the target answers the search prompts once, and each draft ranks those answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ssd_runtime.policy import Strategy
from ssd_runtime.speculation.trace import DraftTrace
from ssd_tune.cache import PassCache
from ssd_tune.measure import Load
from ssd_tune.measure.prompts import Ids, Prompts
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.runner import TrialRunner

ENOUGH_TOKENS = 6000
"""Tokens per round is then known to about 1.5%, and its ratio between draft lengths much better."""
_LONGEST_OUTPUT, _SHORTEST_OUTPUT = 256, 32
_TARGET_SHARE = 0.8  # the drafts' passes take the rest


@dataclass(frozen=True)
class Answers:
    load: Load
    token_ids: Sequence[Ids]


@dataclass(frozen=True)
class _Cached:
    outputs: tuple[DraftTrace, ...]
    seconds: float
    whole: bool


class Tracer:
    """Traces drafts. It keeps the target's answers, so that the target runs once for all of them."""

    def __init__(self, problem: Problem, seconds: float, runner: TrialRunner, cache: PassCache) -> None:
        self._problem, self._seconds, self._runner, self._cache = problem, seconds, runner, cache
        self._answers: Answers | None = None

    @property
    def ran_target(self) -> bool:
        return self._answers is not None

    def trace(self, deployment: Deployment, loaded: Deployment) -> tuple[DraftTrace, ...]:
        """Returns the traces of the deployment's draft. The target runs on `loaded`, if it has to."""
        key = [self._problem.trace_keys[deployment.draft or ""], loaded.spec.numerics, loaded.placement.ranks]
        cached, prompts = self._cache.get("trace", key, _Cached), self._problem.prompts
        # A trace that a much smaller budget cut short is made again.
        if cached and (cached.whole or 2 * cached.seconds >= self._seconds):
            return tuple(cached.outputs)
        answers = self._answers = self._answers or _answer(prompts, loaded, self._seconds, self._runner)
        traces = tuple(self._runner.trace(deployment, answers.load, answers.token_ids))
        self._cache.put("trace", key, _Cached(traces, self._seconds, _is_enough(answers.token_ids, prompts)))
        return traces


def _is_enough(answers: Sequence[Ids], prompts: Prompts) -> bool:
    return len(answers) == len(prompts.search) or sum(map(len, answers)) >= ENOUGH_TOKENS


def _answer(prompts: Prompts, loaded: Deployment, seconds: float, runner: TrialRunner) -> Answers:
    """Decodes the search prompts plainly, in batches as large as the measured costs leave time for."""
    runner.load(loaded)
    deadline = runner.now() + _TARGET_SHARE * seconds
    short = replace(prompts.for_trace(0, 1, min(4, prompts.max_tokens)), ignore_eos=True)
    sample = runner.run(Candidate(loaded, Strategy("ar"), 1), short)
    step, prefill = sample.seconds_per_round, sample.requests[0].first_token_seconds / len(short.prompts[0])
    affordable = max(_SHORTEST_OUTPUT, int((deadline - runner.now()) / 3 / step))
    length = min(prompts.max_tokens, _LONGEST_OUTPUT, affordable)

    def cost(batch: Sequence[Ids]) -> float:
        """Estimates a batch's seconds. A row costs what a prompt's token does, and the first few are free."""
        return prefill * sum(map(len, batch)) + length * max(step, len(batch) * prefill)

    answers: list[Ids] = []
    correction = 1.0
    while not _is_enough(answers, prompts):
        first, start = len(answers), runner.now()
        sizes, left = range(1, loaded.spec.capacity.max_batch + 1), deadline - start
        fitting = [n for n in sizes if correction * cost(prompts.search[first : first + n]) < left]
        if first and len(fitting) < 2:
            break
        load = prompts.for_trace(first, max([2, *fitting]), length)
        sample = runner.run(Candidate(loaded, Strategy("ar"), load.concurrency), load)
        answers += [request.token_ids for request in sample.requests]
        correction = (runner.now() - start) / cost(load.prompts)  # the short run met cold memory
    return Answers(prompts.for_trace(0, len(answers), length), answers)
