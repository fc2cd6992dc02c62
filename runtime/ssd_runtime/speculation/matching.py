"""Finds where a text ended before as it ends now, and judges how much of what followed is worth copying.

The engine and the search's replay both decide by these rules.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ssd_runtime.policy import MAX_DRAFT_LENGTH

LONGEST_MATCH = 32
LONGEST_NGRAM = 3
"""The `ngram` fallback matches no more than this."""
_LEAST_CONFIDENCE = 0.3


class Match(NamedTuple):
    length: int
    follows: int
    """The index of the token after the match. With no match it is the last token's."""

    def copy(self, tokens: Sequence[int], count: int) -> list[int]:
        """Returns the `count` tokens after the match. A copy that reaches the end goes on from itself."""
        period = len(tokens) - self.follows
        return [tokens[self.follows + step % period] for step in range(count)]


class Matcher:
    """Searches one text, which may only grow."""

    def __init__(self, longest: int = LONGEST_MATCH) -> None:
        self._longest = longest
        self._text = ""  # a character for each token, so that `rfind` does the search

    def match(self, tokens: Sequence[int]) -> Match:
        """Returns the longest earlier occurrence of the text's end, and the latest of those."""
        self._text = text = self._text + "".join(map(chr, tokens[len(self._text) :]))
        length, follows = 0, len(text) - 1
        while length < self._longest and (start := text.rfind(text[-length - 1 :], 0, follows)) >= 0:
            length += 1
            follows = start + length
        return Match(length, follows)


def copy_chance(match: int) -> float:
    """Returns the chance that the token after a match of this length comes again.

    The curve is fitted to SmolLM2's answers: 23% after one token, 63% after four and 96% after 32.
    """
    odds: float = 0.3 * match**1.25
    return odds / (1 + odds)


@cache
def copy_length(match: int, lookahead: int, min_confidence: float) -> int:
    """Returns how many tokens to copy: up to the one with which the chance of them all gets too low."""
    count, confidence = 0, 1.0
    while match and count < lookahead and confidence >= max(min_confidence, _LEAST_CONFIDENCE):
        confidence *= copy_chance(match + count)
        count += 1
    return count


@dataclass(slots=True)
class DraftRecord:
    """How one request's drafts have fared. It starts as if three tokens in four had been accepted."""

    accepted: int = 6
    judged: int = 8

    def add(self, accepted: int, rejected: bool) -> None:
        self.accepted += accepted
        self.judged += accepted + rejected

    def loses_to(self, match: int) -> bool:
        """Tells whether a token copied after this match is likelier to be accepted than a drafted one."""
        return copy_chance(match) * self.judged > self.accepted


def traced_matches(prompt: Sequence[int], answer: Sequence[int], longest: int) -> tuple[list[int], list[int]]:
    """Returns the match's length before each token of the answer, and how many tokens its copy gets right."""
    matcher, text, lengths, rights = Matcher(longest), list(prompt), [], []
    for position, token in enumerate(answer):
        match, truth = matcher.match(text), answer[position : position + MAX_DRAFT_LENGTH]
        copied = match.copy(text, len(truth))
        lengths.append(match.length)
        rights.append(next((at for at, each in enumerate(truth) if each != copied[at]), len(truth)))
        text.append(token)
    return lengths, rights
