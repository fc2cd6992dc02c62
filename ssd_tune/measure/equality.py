"""The rule for equal output, which the search and `verify` share.

Two engines that sum in the same order must give the same tokens. Where the orders differ, rounding may
change a token, so a difference is only reported, with how close the two tokens' scores were.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Literal, get_args

from ssd_tune.measure.load import Load
from ssd_tune.measure.sample import Sample

if TYPE_CHECKING:
    from ssd_runtime.engine import Engine

_LARGEST_BIAS = 100
NEAR_TIE = 0.1
"""Two scores this close are expected to change places when sums are rounded differently."""
Agreement = Literal["equal", "near_tie", "not_compared", "beyond_near_tie", "diverged"]
"""How outputs compare with AR's, from best to worst. Only `diverged` is a fault for certain."""


@dataclass(frozen=True)
class Difference:
    """The place at which two answers to one prompt part."""

    request: int
    common: tuple[int, ...]
    tokens: tuple[int | None, int | None]
    """Each answer's next token; None where that answer has ended."""


def compare_outputs(
    ours: Sample, plain: Sample, gap: Callable[[Difference], float]
) -> dict[Difference, Agreement]:
    """Judges each answer that differs from AR's. `gap` is `score_gap` on the engine that gave either."""
    same_order = ours.sum_order is not None and ours.sum_order == plain.sum_order
    found: dict[Difference, Agreement] = {}
    for index, (first, second) in enumerate(zip(ours.requests, plain.requests, strict=True)):
        pairs = list(zip_longest(first.token_ids, second.token_ids))
        at = next((at for at, pair in enumerate(pairs) if pair[0] != pair[1]), None)
        if at is None:
            continue
        difference = Difference(index, first.token_ids[:at], pairs[at])
        if same_order or None in difference.tokens:
            found[difference] = "diverged"
        else:
            found[difference] = "near_tie" if gap(difference) <= NEAR_TIE else "beyond_near_tie"
    return found


def worst(agreements: Iterable[Agreement]) -> Agreement:
    return max(agreements, key=get_args(Agreement).index, default="equal")


def score_gap(engine: Engine, load: Load, difference: Difference) -> float:
    """Returns the gap between the target's scores for the two differing tokens, with the sampler's noise."""
    import torch

    from ssd_kernels.reference import noise

    prompt, params = [*load.prompts[difference.request], *difference.common], load.params(difference.request)
    # A grammar would start again after the prompt, and its tokens may be unlikely, so a bias picks each.
    plain = replace(params, max_tokens=1, logprobs=0, structured_outputs=None)
    picks = [
        replace(plain, logit_bias={token: _LARGEST_BIAS}) for token in difference.tokens if token is not None
    ]
    outputs = [engine.generate([prompt], each)[0] for each in picks]
    logprobs: dict[int | None, float] = {
        each.token_id: each.logprob for output in outputs for each in output.logprobs or ()
    }
    if not set(difference.tokens) <= logprobs.keys():
        return math.inf
    scores = torch.tensor([logprobs[token] for token in difference.tokens])
    if params.temperature:
        high, low = divmod((params.seed or 0) % 2**64, 2**32)
        tokens = torch.tensor(difference.tokens)
        words = noise.random_words(low, high, len(prompt), noise.SHARED_STREAM, tokens)
        scores += params.temperature * noise.gumbels(words)
    return float(scores.max() - scores.min())
