"""Rounds whose proposals vary in size: lookup, chains that stop when unsure, and trees.

No tree is grown. Paths likelier than p number about 1 / p, times how unsure the draft is off the true text,
which no trace sees. The factors are set so that SmolLM2's traces give about the runtime's own rounds.
"""

import math
from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np

from ssd_runtime.speculation.matching import LONGEST_MATCH, DraftRecord, copy_chance, copy_length

from .text import ANSWER_LENGTHS, PERIOD, PROMPT_LENGTHS, TEXTS, adaptive_places

_NODES, _OUTCOMES, _BRANCH_ROWS = 0.95, 0.2, 0.1
_UNSURE, _UNTRIMMED = 0.18, 0.82
_CHILDREN = 8
UNASKED = -1


class State(NamedTuple):
    """What a request's round leaves to its next. Each field has an entry for each request."""

    hit: np.ndarray
    outcome: np.ndarray
    """Its log-probability."""
    accepted: np.ndarray
    judged: np.ndarray
    unread: np.ndarray
    """Copied tokens."""

    @classmethod
    def first(cls, count):
        record = DraftRecord()
        return cls(*(np.full(count, each) for each in (UNASKED, 0.0, record.accepted, record.judged, 0)))


class Rounds(NamedTuple):
    accepted: np.ndarray
    rejected: np.ndarray
    hit: np.ndarray
    size: np.ndarray
    copied: np.ndarray
    passes: np.ndarray
    """The draft's, for which the target waits."""
    unread: np.ndarray
    """The copied tokens that the draft reads first."""


class Work(NamedTuple):
    """Of a whole batch's round."""

    rows: int
    waiting: int
    passes: int
    summed_passes: int
    unread: int
    drafted: int
    drafted_rows: int


def work_of(rounds):
    """Takes arrays whose last axis is the batch, and returns the fields of `Work` along that axis."""
    drafted, rows, passes = ~rounds.copied, rounds.size + 1, rounds.passes
    sums = [each.sum(-1) for each in (rows, passes > 0, passes, rounds.unread, drafted, drafted * rows)]
    return np.stack([*sums[:2], passes.max(-1), *sums[2:]], axis=-1)


def next_rounds(draft, strategy, texts, positions, state):
    """Returns these requests' next rounds, and their states afterwards."""
    at, length = (texts, positions % PERIOD), strategy.lookahead
    match = draft.match_lengths[at]
    copy_size = _copy_sizes(length, strategy.min_confidence)[match]
    copy = np.minimum(draft.copies[at], copy_size), copy_size, copy_size
    if not strategy.uses_draft:
        none = 0 * copy_size
        return Rounds(copy[0], copy[0] < copy_size, state.hit, copy_size, none == 0, none, none), state

    copied = (copy_chance(match) * state.judged > state.accepted) & (strategy.proposer == "both")
    *proposal, held, outcome = (_tree if strategy.is_tree else _chain)(draft, strategy, at, state)
    waits = ~copied & (state.hit != 1)
    if strategy.fallback == "ngram":
        by_ngram, waits = state.hit == 0, waits & (state.hit != 0)
        right = np.minimum(draft.ngram_matches[at], length)
        proposal = [np.where(by_ngram, *pair) for pair in zip((right, length, length), proposal, strict=True)]
        rank = draft.ranks[texts, (positions + right) % PERIOD]
        held = np.where(by_ngram, rank < strategy.branches // (right + 1), held)
    accepted, size, depth = (np.where(copied, *pair) for pair in zip(copy, proposal, strict=True))
    rejected, drafted, hit = accepted < depth, ~copied, np.where(copied, UNASKED, state.hit)
    return Rounds(accepted, rejected, hit, size, copied, waits * depth, drafted * state.unread), State(
        np.where(drafted & (strategy.mode == "ssd"), held, UNASKED),
        outcome,
        state.accepted + drafted * accepted,
        state.judged + drafted * (accepted + rejected),
        copied * (state.unread + accepted + 1),
    )


@cache
def _copy_sizes(length, confidence):
    return np.array([copy_length(match, length, confidence) for match in range(LONGEST_MATCH + 1)])


def _ahead(at, count):
    return at[0][:, None], (at[1][:, None] + np.arange(count)) % PERIOD


def _trunk(draft, at, length):
    """Returns the log-probabilities of the draft's own first 1, 2, ... choices."""
    ahead, (on_path, off_path) = _ahead(at, length), draft.top_logprobs
    return np.where(np.arange(length) <= draft.matches[at][:, None], on_path[ahead], off_path[ahead]).cumsum(
        1
    )


def _least(strategy):
    return math.log(strategy.min_confidence) if strategy.min_confidence else -math.inf


def _chain(draft, strategy, at, state):
    """Returns the accepted tokens, the size, the depth, whether the cache holds the outcome, and 0."""
    length, counts = strategy.lookahead, strategy.fan_out_counts
    size = 1 + (_trunk(draft, at, length - 1) >= _least(strategy)).sum(1)
    accepted, held = np.minimum(draft.matches[at], size), np.zeros(len(size), bool)
    if strategy.branches and counts:
        guesses = np.where(
            accepted < size, np.take(counts, accepted) + 1, np.cumsum(counts[::-1])[::-1][accepted]
        )
        held = draft.ranks[at[0], (at[1] + accepted) % PERIOD] < guesses
    for each in set(size.tolist()) if strategy.branches and not counts else ():
        held |= (size == each) & (adaptive_places(draft, each, strategy.sharpness)[at] < strategy.branches)
    return accepted, size, size, held, state.outcome


def _tree(draft, strategy, at, state):
    """Returns the same for a tree, with the outcome's log-probability."""
    length, nodes, each = strategy.lookahead, strategy.tree_nodes, np.arange(len(at[0]))
    ahead, crowding = _ahead(at, length + 1), draft.crowding[at][:, None]

    def places(logprobs):  # a shallow tree has fewer paths to choose from
        rivals = _NODES * crowding * length / (length + 6) * np.expm1(-logprobs)
        return np.arange(1, logprobs.shape[1] + 1) + rivals

    true = draft.true_logprobs[ahead].cumsum(1)
    own = places(true)
    held = ((own <= nodes) & (draft.ranks[ahead] < _CHILDREN))[:, :length]
    has_row = _BRANCH_ROWS * crowding * np.exp(-state.outcome[:, None] - true) <= strategy.branch_rows
    held[:, 1:] &= has_row[:, : length - 1] | (state.hit != 1)[:, None]
    trunk, least = _trunk(draft, at, length), _least(strategy)
    most = 1 + (np.maximum(trunk, true[:, :length])[:, :-1] >= least).sum(1)  # by the best known path
    held &= np.arange(length) < most[:, None]
    size = np.minimum(nodes, _CHILDREN ** np.minimum(most, 3))
    if strategy.branches:  # a likely node is left to the cache if the draft is unsure what follows it
        is_unsure = draft.top_logprobs[0][ahead][:, 2:length] < math.log(_UNSURE)
        held[:, 1:-1] &= ~(is_unsure & (true[:, 1 : length - 1] > -math.log(strategy.branches)))
        size = np.ceil(_UNTRIMMED * size).astype(int)
    accepted = np.logical_and.accumulate(held, axis=1).sum(1)
    depth = np.maximum(accepted, np.minimum(most, 2 + (places(trunk) < nodes).sum(1)))
    outcome = true[each, accepted]
    is_guessed = _OUTCOMES * np.exp(-outcome) * crowding[:, 0] <= strategy.branches + nodes / 2
    return accepted, size, depth, is_guessed, outcome


class Population(NamedTuple):
    tokens: float
    """In a mean round."""
    context: float
    rounds: Rounds


@cache
def population(draft, strategy, max_tokens):
    """Decodes every text to its end."""
    ends, texts, positions = np.minimum(ANSWER_LENGTHS, max_tokens), np.arange(TEXTS), np.ones(TEXTS, int)
    state, found, context = State.first(TEXTS), [], 0
    while len(texts):
        rounds, state = next_rounds(draft, strategy, texts, positions, state)
        found.append(rounds)
        context += (PROMPT_LENGTHS[texts] + positions).sum()
        positions = positions + rounds.accepted + 1
        live = positions < ends[texts]
        texts, positions, state = texts[live], positions[live], State(*(each[live] for each in state))
    rounds = Rounds(*map(np.concatenate, zip(*found, strict=True)))
    return Population(float((ends - 1).sum() / len(rounds.size)), float(context / len(rounds.size)), rounds)


@cache
def works(draft, strategy, max_tokens, batch):
    """Returns the work of rounds whose requests are drawn from the population, each with its share."""
    rounds = population(draft, strategy, max_tokens).rounds
    drawn = np.random.default_rng(0).permutation(len(rounds.size))
    drawn = drawn[: len(drawn) - len(drawn) % batch].reshape(-1, batch)
    counts = Counter(map(tuple, work_of(Rounds(*(each[drawn] for each in rounds))).tolist()))
    return [(Work(*work), count / len(drawn)) for work, count in counts.items()]
