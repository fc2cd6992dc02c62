"""Compares a config's outputs with AR's under the same numerics."""

import math
from collections.abc import Iterable
from typing import get_args

from ssd_tune.results.evidence import Agreement
from ssd_tune.search.finalists import is_reference_for
from ssd_tune.search.heats import Heats
from ssd_tune.search.rig import Rig, RunFailed
from ssd_tune.search.site import Setup

NEAR_TIE = 0.1
"""Two scores this close may change places when sums are rounded differently."""


def worst(agreements: Iterable[Agreement]) -> Agreement:
    found = set(agreements)
    return "diverged" if "diverged" in found else max(found, key=get_args(Agreement).index)


def agreement(setup: Setup, heats: Heats, rig: Rig) -> Agreement:
    level = setup.concurrency
    plain = next((each for each in heats.samples if is_reference_for(each, setup)), None)
    if plain is None or (setup.strategy.acceptance == "rejection" and heats.load(0, level).temperature):
        return "not_compared"
    found: list[Agreement] = []
    for round_ in heats.samples[setup].keys() & heats.samples[plain].keys():
        pairs = zip(heats.samples[setup][round_].requests, heats.samples[plain][round_].requests, strict=True)
        for index, (ours, theirs) in enumerate(pairs):
            if ours.token_ids == theirs.token_ids:
                found.append("equal")
                continue
            tokens = enumerate(zip(ours.token_ids, theirs.token_ids, strict=False))
            at, rivals = next(((at, pair) for at, pair in tokens if pair[0] != pair[1]), (0, None))
            if rivals is None:  # the same tokens, but one output ended early
                return "diverged"
            try:
                gap = rig.margin(setup.site, heats.load(round_, level), index, ours.token_ids[:at], rivals)
            except RunFailed:
                gap = math.inf
            if gap > NEAR_TIE:
                return "diverged"
            found.append("near_tie")
    return worst(found or ["not_compared"])
