"""The population of prompts and answers, and how a draft ranks each token of them.

A draft gives its own choice the weight exp(gap), and its j-th alternative the weight j^-slope. The target's
token is drawn from a flatter, noisier distribution, so the draft's confidence is useful but not calibrated.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from ssd_runtime.policy import MAX_DRAFT_LENGTH
from ssd_runtime.speculation.matching import LONGEST_MATCH, copy_chance
from ssd_runtime.speculation.trace import TOP, DraftTrace

KINDS, PER_KIND = 3, 168
TEXTS = KINDS * PER_KIND
PERIOD = 256
"""A longer answer repeats its acceptance."""
_ANSWER_IDS = 10_000  # prompts' ids are lower
_KIND_EASE, _PROMPT_SCATTER, _STREAKS, _RISE = (2.0, 4.4, 3.5), 0.8, 1.9, 1.2
_SLOPES = np.array([1.4, 1.6, 1.8, 2.1], np.float32)
_ALTERNATIVES = np.arange(1, 1000, dtype=np.float32)

_random = np.random.default_rng(0)
PROMPT_LENGTHS = _random.lognormal(np.log(68), 0.3, TEXTS).astype(int)
ANSWER_LENGTHS = 8 + _random.lognormal(np.log(210), 0.65, TEXTS).astype(int)


def sample_prompts(count, seed):
    """Draws prompts from the population, taking the kinds in turn. The first id names the text."""
    drawn = np.random.default_rng([seed, 0]).integers(PER_KIND, size=count).tolist()
    texts = [index % KINDS * PER_KIND + each for index, each in enumerate(drawn)]
    return [[text] + [index % _ANSWER_IDS] * (PROMPT_LENGTHS[text] - 1) for index, text in enumerate(texts)]


@dataclass(frozen=True)
class Answer:
    """What the target writes after a prompt. A prompt that ends in part of its own answer continues it."""

    text: int
    start: int
    salt: int

    @classmethod
    def to(cls, load, index):
        prompt = load.prompts[index]
        own = next((at for at, token in enumerate(prompt) if token >= _ANSWER_IDS), len(prompt))
        seed = load.params(index).seed + 1 if load.temperature else 0
        # Each kind is sorted by ease, so another seed gives another text that is about as easy.
        return cls(prompt[0] % TEXTS ^ seed % 8, len(prompt) - own, hash((seed, *prompt[:own])))

    def length(self, load):
        natural = max(1, int(ANSWER_LENGTHS[self.text]) - self.start)
        return load.max_tokens if load.ignore_eos else min(load.max_tokens, natural)

    def token_ids(self, count):
        return [
            _ANSWER_IDS + (self.salt + 7919 * at) % 30_011 for at in range(self.start, self.start + count)
        ]


@dataclass(frozen=True, eq=False)
class Draft:
    """Arrays of [text, position]."""

    gaps: np.ndarray
    gaps_off_path: np.ndarray
    """The draft's confidence after one of its own wrong tokens, which no trace sees."""
    slopes: np.ndarray
    """Indices into `_SLOPES`."""
    ranks: np.ndarray
    matches: np.ndarray
    """How many tokens from here on the draft gets right."""
    ngram_matches: np.ndarray
    match_lengths: np.ndarray
    copies: np.ndarray
    """How many tokens from here on lookup gets right."""

    def listed(self, at):
        """Returns the log-probabilities of the draft's `TOP` choices at these places."""
        first, second, slope = (each[:, None] for each in _logprobs(self.gaps[at], self.slopes[at], 1.0))
        return np.hstack([first, second - slope * np.log(_ALTERNATIVES[: TOP - 1])]).astype(float).round(3)

    def trace(self, answer, count):
        at = answer.text, np.arange(answer.start, answer.start + count) % PERIOD
        ngram, copies = (
            np.minimum(each[at], np.arange(count, 0, -1)) for each in (self.ngram_matches, self.copies)
        )
        fields = self.ranks[at], self.listed(at), ngram, np.zeros(0), self.match_lengths[at], copies
        return DraftTrace(*(each.tolist() for each in fields))

    @cached_property
    def top_logprobs(self):
        """Of the draft's own choice, on the true text and off it."""
        both = self.gaps, self.gaps_off_path
        return [_logprobs(gaps, self.slopes, 1.0)[0].astype(float).round(3) for gaps in both]

    @cached_property
    def true_logprobs(self):
        first, second, slope = _logprobs(self.gaps, self.slopes, 1.0)
        return np.where(self.ranks, second - slope * np.log(np.maximum(self.ranks, 1)), first).astype(float)

    @cached_property
    def crowding(self):
        """A factor on the number of likely paths that leave the true text."""
        return np.random.default_rng(2).lognormal(0, 0.4, self.ranks.shape)


@dataclass(frozen=True, eq=False)
class TracedDraft(Draft):
    """A real draft. Each text repeats one of its traces, and the traces' order gives the kinds."""

    logprobs: np.ndarray
    rows: np.ndarray
    """Indices into `logprobs`."""

    @classmethod
    def of(cls, traces):
        def joined(name):
            return np.concatenate([getattr(each, name) for each in traces])

        lengths, own = np.array([len(each.ranks) for each in traces]), np.arange(TEXTS) * len(traces) // TEXTS
        rows = (np.cumsum(lengths) - lengths)[own, None] + np.arange(PERIOD) % lengths[own, None]
        logprobs, ranks = joined("top_logprobs"), joined("ranks")[rows]
        rest = np.log(np.maximum(-np.expm1(logprobs[rows, 0]), 1e-4))
        slopes = np.abs((rest - logprobs[rows, 1])[..., None] - _log_tails(1.0)).argmin(axis=-1)
        gaps = (logprobs[rows, 0] - rest + _log_tails(1.0)[slopes]).astype(np.float32)
        off_path = np.random.default_rng(3).permuted(gaps, axis=1)
        copying = (joined(name)[rows] for name in ("ngram_matches", "match_lengths", "lookup_matches"))
        return cls(gaps, off_path, slopes, ranks, _run_lengths(ranks == 0), *copying, logprobs, rows)

    def listed(self, at):
        return self.logprobs[self.rows[at]]

    @cached_property
    def true_logprobs(self):
        return np.where(self.ranks < TOP, self.logprobs[self.rows, np.minimum(self.ranks, TOP - 1)], -20.0)


@cache
def draft_of(int8, poor=False):
    """All drafts share their random draws, so they mostly agree."""
    random, shape = np.random.default_rng(1), (TEXTS, PERIOD)
    scatter = np.sort(random.normal(0, _PROMPT_SCATTER, (KINDS, PER_KIND)))
    ease = (np.array(_KIND_EASE)[:, None] + scatter).reshape(-1, 1) - 3 * poor
    ease = ease + _RISE * (0.5 - np.exp(-np.arange(PERIOD) / 50)) + _STREAKS * _streaks(random, 0.75)
    latent, off_path = ease + random.normal(0, 2.2, shape), ease - 1 + random.normal(0, 2.2, shape)
    slopes = random.integers(len(_SLOPES), size=shape)
    miscalibration, chance, which = random.normal(0.1, 0.6, shape), random.random(shape), random.random(shape)
    repeats = _streaks(random, 0.9) > 0.85
    if int8:
        latent = latent + random.normal(-0.07, 0.25, shape)
    gaps = np.logaddexp(0, latent)
    weights = np.cumsum(_ALTERNATIVES ** -_SLOPES[:, None], axis=1)
    wrong = chance < weights[slopes, -1] / (weights[slopes, -1] + np.exp(0.85 * gaps + miscalibration))
    alternative = np.choose(slopes, [1 + np.searchsorted(each / each[-1], which) for each in weights])
    return Draft(
        gaps.astype(np.float32),
        np.logaddexp(0, off_path).astype(np.float32),
        slopes,
        ranks=wrong * alternative,
        matches=_run_lengths(~wrong),
        ngram_matches=_run_lengths(repeats & (ease > 1) & (chance > 0.1)),
        **_copying(),
    )


@cache
def _copying():
    """A match grows while its copy is right. Tokens that a draft finds easy are not favoured."""
    random, lengths = np.random.default_rng(4), np.zeros((TEXTS, PERIOD + 1), int)
    luck, fresh = random.random(lengths.shape), random.choice(4, lengths.shape, p=(0.5, 0.3, 0.15, 0.05))
    right = np.zeros((TEXTS, PERIOD), bool)
    for at in range(PERIOD):
        right[:, at] = luck[:, at] < 0.9 * copy_chance(lengths[:, at])
        lengths[:, at + 1] = np.where(
            right[:, at], np.minimum(lengths[:, at] + 1, LONGEST_MATCH), fresh[:, at]
        )
    return {"match_lengths": lengths[:, :PERIOD], "copies": _run_lengths(right)}


@cache
def adaptive_places(draft, length, sharpness):
    """For a round that starts at each position: how many outcomes `adaptive` guesses before the true one."""
    on_path, off_path = _both_logprobs(draft, sharpness)
    accepted = np.minimum(draft.matches, length)
    first, second, slope = on_path
    at = np.arange(TEXTS)[:, None], np.arange(PERIOD) + accepted
    ranks, sums = draft.ranks[at[0], at[1] % PERIOD], np.cumsum(first, axis=1) - first
    bonus = np.where(ranks, second[at] - slope[at] * np.log(np.maximum(ranks, 1)), first[at])
    true = (sums[at] - sums[:, :PERIOD] + bonus + 1e-3).astype(np.float32)  # it does not precede itself
    places, lead = np.zeros_like(true), -true
    for depth in range(length + 1):
        window, seen = np.s_[:, depth : depth + PERIOD], depth <= accepted
        places += np.floor(
            np.exp((lead + np.where(seen, second[window], off_path[1][window])) / slope[window])
        )
        lead += np.where(seen, first[window], off_path[0][window])
    return np.minimum(places + (lead > 0), 255).astype(np.uint8)


@cache
def _both_logprobs(draft, sharpness):
    wrapped = np.s_[:, np.arange(PERIOD + MAX_DRAFT_LENGTH + 1) % PERIOD]
    slopes = np.ascontiguousarray(draft.slopes[wrapped])
    both = (np.ascontiguousarray(gaps[wrapped]) for gaps in (draft.gaps, draft.gaps_off_path))
    return [_logprobs(gaps, slopes, sharpness) for gaps in both]


def _logprobs(gaps, slopes, sharpness):
    """Returns the log-probabilities of the draft's first and second choices, and the slope of the rest."""
    total = np.logaddexp(sharpness * gaps, _log_tails(sharpness)[slopes])
    return sharpness * gaps - total, -total, sharpness * _SLOPES[slopes]


@cache
def _log_tails(sharpness):
    return np.log((_ALTERNATIVES ** (-sharpness * _SLOPES[:, None])).sum(axis=1))


def _streaks(random, correlation):
    values = random.normal(size=(TEXTS, PERIOD))
    for at in range(1, PERIOD):
        values[:, at] = correlation * values[:, at - 1] + (1 - correlation**2) ** 0.5 * values[:, at]
    return values


def _run_lengths(right):
    lengths, unbroken = np.zeros(right.shape, np.int8), True
    for ahead in range(MAX_DRAFT_LENGTH):
        unbroken = unbroken & np.roll(right, -ahead, axis=1)
        lengths += unbroken
    return lengths
