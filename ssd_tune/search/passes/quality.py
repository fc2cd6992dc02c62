"""The quality pass: compares a rounded target with its float weights, on answers to held-out prompts.

It runs last, in time that is kept from the confirm pass, so that it can have a device to itself.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean

from ssd_kernels.formats import ROUNDED, quantization_of
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.policy import Strategy
from ssd_tune.measure.prompts import Ids
from ssd_tune.measure.quality import Quality
from ssd_tune.plan.figures import cpu_multiply_gain
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.interrupts import Interrupts
from ssd_tune.search.passes.optimize.findings import Findings
from ssd_tune.search.passes.plan.deployments import LOAD_BYTES_PER_SECOND
from ssd_tune.search.resources import Resources
from ssd_tune.search.runner import RunFailed
from ssd_tune.wording import duration

_SHARE, _LARGEST_SHARE = 0.1, 0.25  # of the budget: for the texts, and the most for them and the loads
_OF_THE_REST = 2 / 3  # the most of the time that the confirm pass would have had
_FEWEST_PROMPTS, _ENOUGH_PROMPTS = 4, 16  # answers are shortened to make room for enough
_SHORTEST_ANSWER, _LONGEST_ANSWER = 32, 256
_MOST_TOKENS = 32_768  # each has a state on the device
_INTERRUPTED = "The search was interrupted."


@dataclass(frozen=True)
class _Cached:
    budget: float
    quality: Quality


def seconds_for_quality(findings: Findings, resources: Resources) -> float:
    """Returns the time to keep for the pass."""
    if findings.interrupted or _obstacle(findings):
        return 0.0
    plan, budget = _QualityPass(findings, resources), resources.budget
    limit = min(_LARGEST_SHARE * budget.seconds, _OF_THE_REST * budget.left)
    return 0.0 if plan.cached() or plan.least > limit else min(plan.wanted, limit)


def measure_quality(
    findings: Findings, kept: float, resources: Resources, interrupts: Interrupts
) -> tuple[Findings, Quality | str]:
    """Returns the quality, or why there is none. After an interrupt, the findings say so."""
    if obstacle := _obstacle(findings):
        return findings, obstacle
    plan = _QualityPass(findings, resources)
    if (cached := plan.cached()) or findings.interrupted:
        return findings, cached or _INTERRUPTED
    seconds = min(plan.wanted, max(kept, resources.budget.left))
    if not kept and seconds < plan.least:
        enough = max(plan.least / _LARGEST_SHARE, resources.budget.seconds + 2 * plan.least)
        return findings, (
            f"It takes at least {duration(plan.least)}, which the budget had no room for. Search again with "
            f"budget={math.ceil(enough / 60)}m or more."
        )
    with suppress(KeyboardInterrupt), interrupts.armed(), resources.budget.spending("quality"):
        try:
            return findings, plan.run(seconds)
        except RunFailed as error:
            return findings, f"The comparison failed: {error}"
    return replace(findings, interrupted=True), _INTERRUPTED


def _obstacle(findings: Findings) -> str | None:
    problem = findings.predictor.problem
    if problem.random_weights:
        return "The weights are random."
    if not problem.deployments[0].spec.target.quantize:
        return "The checkpoint has no float weights to compare with."
    if not findings.loaded:
        return _INTERRUPTED if findings.interrupted else "No engine loaded."
    return None


def _float_cost(deployment: Deployment) -> float:
    """Returns the time of a row in floats, over a rounded one's."""
    quantize, on_cpu = deployment.spec.target.quantize, deployment.placement.target == "cpu"
    return cpu_multiply_gain(quantization_of(ROUNDED[quantize])) if quantize and on_cpu else 1.0


class _QualityPass:
    def __init__(self, findings: Findings, resources: Resources) -> None:
        self._findings, self._resources = findings, resources
        problem, budget = findings.predictor.problem, resources.budget
        self._prompts = problem.prompts
        # It runs on this deployment's first device, which then does the work of all its ranks.
        self._deployment = min(
            problem.deployments, key=lambda each: self._row_seconds(each) * each.placement.ranks
        )
        ranks, batch = (
            self._deployment.placement.ranks,
            min(_FEWEST_PROMPTS, self._deployment.spec.capacity.max_batch),
        )
        self._prefill = self._row_seconds(self._deployment)
        self._decode = float(findings.predictor.model.costs(self._deployment).target_pass(batch)) / batch
        self._row = (1 + _float_cost(self._deployment)) * ranks * self._prefill
        floats = read_config(replace(self._deployment.spec.target, quantize=None)).shapes().weight_bytes
        self._loads = ranks * budget.by_pass["load"] / len(findings.loaded) + floats / LOAD_BYTES_PER_SECOND
        self._key = [problem.trace_keys.get(""), self._deployment.spec.numerics]

        numbers = self._prompts.numbers(held_out=True)
        shortest, longest = (min(self._prompts.max_tokens, n) for n in (_SHORTEST_ANSWER, _LONGEST_ANSWER))
        self._lengths = shortest, longest
        self.least = self._loads + sum(self._cost(each, shortest) for each in numbers[:_FEWEST_PROMPTS])
        most = self._loads + sum(self._cost(each, longest) for each in self._fitting(longest, float("inf")))
        self.wanted = max(self.least, min(most, self._loads + _SHARE * budget.seconds))

    def cached(self) -> Quality | None:
        """Returns an earlier search's result, unless a much smaller budget limited it."""
        cached: _Cached | None = self._resources.cache.get("quality", self._key, _Cached)
        return cached.quality if cached and self._resources.budget.seconds <= 2 * cached.budget else None

    def run(self, seconds: float) -> Quality:
        resources, held_out = self._resources, self._prompts.held_out
        resources.progress.say("Comparing the rounded weights with the floats")
        room, (shortest, longest) = seconds - self._loads, self._lengths
        length = room / self._row / min(_ENOUGH_PROMPTS, len(held_out)) - fmean(map(len, held_out))
        length = min(longest, max(shortest, int(length)))
        answers = self._answers(self._fitting(length, room), length)
        prompts = [self._prompts.numbered[each] for each in answers]
        quality = resources.runner.quality(self._deployment, prompts, list(answers.values()), seconds)
        resources.cache.put("quality", self._key, _Cached(resources.budget.seconds, quality))
        return quality

    def _fitting(self, length: int, seconds: float) -> list[int]:
        """Returns the first held-out prompts, as many as there is time and memory for."""
        chosen: list[int] = []
        tokens = 0
        for number in self._prompts.numbers(held_out=True):
            seconds -= self._cost(number, length)
            tokens += len(self._prompts.numbered[number]) + length
            if len(chosen) >= _FEWEST_PROMPTS and (seconds < 0 or tokens > _MOST_TOKENS):
                break
            chosen.append(number)
        return chosen

    def _answers(self, numbers: list[int], length: int) -> dict[int, Ids]:
        """Returns the rounded target's answers: the trace's, or else new ones."""
        traced, runner = self._findings.trace.answers, self._resources.runner
        answers = {each: traced[each].token_ids[:length] for each in numbers if each in traced}
        if missing := [each for each in numbers if each not in traced]:
            host = min(self._findings.loaded, key=lambda d: (not runner.is_loaded(d), self._row_seconds(d)))
            batch = min(len(missing), host.spec.capacity.max_batch)
            load = self._prompts.load(missing, length, batch)
            sample = runner.run(Candidate(host, Strategy("ar"), batch, "default"), load)
            answers |= {n: each.token_ids for n, each in zip(missing, sample.requests, strict=True)}
        return {number: each for number, each in answers.items() if each}  # a grammar may allow no token

    def _cost(self, number: int, length: int) -> float:
        """Returns the seconds that a prompt adds, with the writing of its answer if the trace has none."""
        prompt, is_new = len(self._prompts.numbered[number]), number not in self._findings.trace.answers
        return (prompt + length) * self._row + is_new * (prompt * self._prefill + length * self._decode)

    def _row_seconds(self, deployment: Deployment) -> float:
        batch, prompt = self._prompts.concurrency[0], fmean(map(len, self._prompts.numbered))
        return self._findings.predictor.prefill_seconds(deployment, batch) / (batch * prompt)
