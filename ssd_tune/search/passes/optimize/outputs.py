"""Compares what trials write with AR's text."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ssd_runtime.policy import Strategy
from ssd_tune.measure import Load, Sample
from ssd_tune.measure.equality import Agreement, Difference, compare_outputs, worst
from ssd_tune.search.candidates import Candidate
from ssd_tune.search.passes.trace import Answer
from ssd_tune.search.runner import RunFailed, TrialRunner


def writes_ars_text(candidate: Candidate, temperature: float) -> bool:
    """Tells whether the candidate must write AR's text. Sampled `rejection` keeps only its distribution."""
    return not (candidate.strategy.acceptance == "rejection" and temperature)


def compare_with_ar(
    runner: TrialRunner, candidate: Candidate, load: Load, sample: Sample, answers: Mapping[int, Answer]
) -> Agreement | None:
    """Compares a run with the trace's answers, as far as both go. None if they may differ, or are unknown.

    Where it leaves answers that were summed in another order, AR runs again in the candidate's own order.
    """
    known = [answers.get(number) for number in load.seeds[: len(sample.requests)]]
    if not (writes_ars_text(candidate, load.temperature) and all(known)):
        return None
    texts = [each.token_ids for each in known if each]
    orders = {each.sum_order for each in known if each}
    pairs = zip(sample.requests, texts, strict=True)
    requests = tuple(replace(request, token_ids=tuple(text)) for request, text in pairs)
    plain = replace(sample, requests=requests, sum_order=orders.pop() if len(orders) == 1 else None)
    if sample.sum_order not in (None, plain.sum_order) and compare_outputs(*_cut(sample, plain), lambda _: 0):
        again = replace(
            load, prompts=load.prompts[: len(requests)], max_tokens=max(r.tokens for r in sample.requests)
        )
        plain = runner.run(
            replace(candidate, strategy=Strategy("ar")), replace(again, cold=False, seconds=None, rounds=None)
        )
    return worst(compare_outputs(*_cut(sample, plain), partial(_gap, runner, candidate, load)).values())


def _cut(first: Sample, second: Sample) -> tuple[Sample, Sample]:
    """Returns both samples with each answer cut to the length of the shorter."""
    pairs = zip(first.requests, second.requests, strict=True)
    lengths = [min(len(ours.token_ids), len(theirs.token_ids)) for ours, theirs in pairs]

    def cut(sample: Sample) -> Sample:
        pairs = zip(sample.requests, lengths, strict=True)
        return replace(
            sample, requests=tuple(replace(each, token_ids=each.token_ids[:n]) for each, n in pairs)
        )

    return cut(first), cut(second)


def _gap(runner: TrialRunner, candidate: Candidate, load: Load, difference: Difference) -> float:
    try:
        return runner.score_gap(candidate, load, difference)
    except RunFailed:
        return math.inf
