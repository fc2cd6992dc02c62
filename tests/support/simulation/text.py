"""The population of prompts and answers, and how a draft ranks each token of them.

A draft gives its own choice the weight exp(gap), and its j-th alternative the weight j^-slope. The target's
token is drawn from a flatter, noisier distribution, so the draft's confidence is useful but not calibrated.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from ssd_runtime.policy import MAX_DRAFT_LENGTH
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

    def trace(self, answer, count):
        at = answer.text, np.arange(answer.start, answer.start + count) % PERIOD
        first, second, slope = (each[:, None] for each in _logprobs(self.gaps[at], self.slopes[at], 1.0))
        top = np.hstack([first, second - slope * np.log(_ALTERNATIVES[: TOP - 1])]).astype(float).round(3)
        ngram = np.minimum(self.ngram_matches[at], np.arange(count, 0, -1))
        return DraftTrace(self.ranks[at].tolist(), top.tolist(), ngram.tolist())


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
    )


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
