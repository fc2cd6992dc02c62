"""Compares a tuned config's tokens with AR's, for `verify`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ssd_runtime.policy import Policy
from ssd_runtime.spec import ModelSource
from ssd_runtime.speculation.imposed import imposed_rates
from ssd_tune.compare.claims import (
    Answer,
)
from ssd_tune.compare.rounds import PromptBatches
from ssd_tune.compare.runner import BenchRunner
from ssd_tune.measure import Load
from ssd_tune.measure.equality import Agreement, Difference, compare_outputs, score_gap, worst

_TOKEN_ROUNDS, _TOKEN_LIMIT = 3, 64


def token_loads(batches: PromptBatches, policy: Policy, max_batch: int) -> list[Load]:
    """Returns batches for each entry of the policy. Only `coupled` promises AR's text when sampling."""
    sampled = all(entry.strategy.acceptance == "coupled" for entry in policy.entries)
    loads = [
        replace(each.load, max_tokens=min(each.load.max_tokens, _TOKEN_LIMIT))
        for entry in policy.entries
        if entry.min_batch <= max_batch
        for each in batches.take(entry.min_batch, _TOKEN_ROUNDS if entry.min_batch == 1 else 1)
    ]
    return loads if sampled else [replace(each, temperature=0.0, sampling=()) for each in loads]


def compare_tokens(runner: BenchRunner, loads: Sequence[Load], target: ModelSource) -> Answer:
    if (acceptance := target.acceptance) is not None:
        return (
            "skipped",
            f"Not compared with AR's, since draws decide what is kept.\n{imposed_rates(acceptance)}",
        )
    tuned, plain = ([runner.run(name, load) for load in loads] for name in ("tuned", "ar"))
    found: dict[Difference, Agreement] = {}
    answers = 0
    for load, ours, theirs in zip(loads, tuned, plain, strict=True):
        agreements = compare_outputs(ours, theirs, partial(score_gap, runner.engine("ar"), load))
        found |= {replace(each, request=answers + each.request): agreements[each] for each in agreements}
        answers += len(load.prompts)
    agreement = worst(found.values())
    if agreement in ("equal", "near_tie"):
        tokens = sum(request.tokens for sample in plain for request in sample.requests)
        detail = f"{answers - len(found)} of {answers} answers ({tokens} tokens) equal AR's."
        if found:
            detail += " The others part at a near-tie, as deterministic=false permits."
        if target.quantize:
            detail += f" AR ran on the same weights, rounded to {target.quantize}, and not on the floats."
        return "pass", detail
    first = next(each for each in found if found[each] == agreement)
    where = f"Answer {first.request + 1} of {answers} leaves AR's at token {len(first.common) + 1}"
    detail = f"{where}: {first.tokens[0]}, not {first.tokens[1]}."
    if agreement == "diverged":
        return "fail", f'{detail} Load with mode="ar" until this is explained.'
    return "warn", f"{detail} That is no near-tie, but under deterministic=false sums have no fixed order."
