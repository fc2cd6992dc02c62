"""Predicts SD with proposals that vary in size: drafts that stop when unsure, trees, and lookup."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from ssd_runtime.policy import Strategy
from ssd_tune.plan.roofline import DRAFT_LENGTHS, ModelTimer

Kind = Literal["confidence", "tree", "lookup"]

_CONCENTRATION = 1.5
"""The sum of the parameters of the beta distribution that a draft's top probability is drawn from."""
_REFUSED_COPIES = 0.7
"""The copied tokens that a round of lookup verifies in vain. Both figures are SmolLM2's."""
_CHILDREN, _SAMPLES = 4, 1000
_DEEPEST = max(DRAFT_LENGTHS)
_GROWN = (
    *(Strategy("sd", _DEEPEST, min_confidence=each) for each in (0.2, 0.4, 0.6)),
    *(Strategy("sd", depth, tree_nodes=nodes) for depth, nodes in ((2, 3), (4, 7), (5, 15), (6, 31))),
    Strategy("sd", _DEEPEST, tree_nodes=31, min_confidence=0.1),
)


@dataclass(frozen=True)
class Prediction:
    speed: float
    """Tokens per second over all streams."""
    tokens_per_round: float
    rows_per_round: float
    """Of one request in the verify."""


class MeanRound(NamedTuple):
    tokens: float
    rows: float
    draft_passes: tuple[tuple[float, float], ...] = ()
    """For each depth, the chance that a request needs the pass, and its mean rows there."""


def predict_proposals(verifier: ModelTimer, drafter: ModelTimer | None) -> dict[Kind, Prediction]:
    """Returns each kind of proposal at its best setting. With no draft there is only lookup."""
    traffic = verifier.traffic
    tokens = 1 / (1 - traffic.copied)  # each round has one token that is not copied
    rounds: list[tuple[Kind, MeanRound]] = [("lookup", MeanRound(tokens, tokens + _REFUSED_COPIES))]
    for each in _GROWN if drafter else ():
        rounds.append(("tree" if each.is_tree else "confidence", grown_round(each, traffic.acceptance)))
    best: dict[Kind, Prediction] = {}
    for kind, (tokens, rows, passes) in rounds:
        seconds = verifier.seconds(rows)
        if drafter:  # a pass runs if any request of the batch needs it
            seconds += sum((1 - (1 - need) ** traffic.batch) * drafter.seconds(size) for need, size in passes)
        found = Prediction(traffic.batch * tokens / seconds, tokens, rows)
        best[kind] = max(best.get(kind, found), found, key=lambda each: each.speed)
    return best


@lru_cache(64)
def grown_round(strategy: Strategy, acceptance: float) -> MeanRound:
    """Grows many proposals of a draft whose probabilities are the true chances of acceptance.

    Its top probability averages `acceptance`. Of the rest, 1 / n is left after its next n - 1 choices.
    """
    random, most, limit = np.random.default_rng(0), strategy.most_drafted, strategy.min_confidence
    shape = _CONCENTRATION * np.clip([acceptance, 1 - acceptance], 1e-6, None)
    others = -np.diff(1 / np.arange(1, (_CHILDREN if strategy.is_tree else 1) + 1))
    frontier, kept, passes = np.ones((_SAMPLES, 1)), np.zeros((_SAMPLES, 0)), []
    for _ in range(strategy.lookahead):
        passes.append((float(frontier.any(1).mean()), float((frontier > 0).sum(1).mean())))
        top = random.beta(shape[0], shape[1], (*frontier.shape, 1)).clip(1e-6, 1 - 1e-6)
        choices = np.concatenate([top, np.minimum(top, (1 - top) * others)], axis=2)
        children = (frontier[..., None] * choices).reshape(_SAMPLES, -1)
        kept = np.sort(np.concatenate([kept, children], axis=1))[:, -most:]
        children = np.sort(children)[:, -most:]
        frontier = np.where((children >= kept[:, :1]) & (children[:, -1:] >= limit), children, 0)
    return MeanRound(1 + float(kept.sum(1).mean()), 1 + float((kept > 0).sum(1).mean()), tuple(passes))
