"""The `ngram` fallback: propose what followed the last time that the text ended as it does now."""

from collections.abc import Sequence

from ssd_runtime.policy import MAX_DRAFT_LENGTH

_LONGEST = 3


class NgramIndex:
    """Finds the latest occurrence of each n-gram in one text, which may only grow."""

    def __init__(self) -> None:
        self._follows: dict[tuple[int, ...], int] = {}  # n-gram -> where its latest continuation starts
        self._indexed = 1

    def continuation(self, tokens: Sequence[int], count: int) -> list[int]:
        """Returns `count` tokens: what followed the longest match, or with no match the last token again."""
        for position in range(self._indexed, len(tokens)):
            for size in range(1, min(_LONGEST, position) + 1):
                self._follows[tuple(tokens[position - size : position])] = position
        self._indexed = len(tokens)
        matches = (self._follows.get(tuple(tokens[-size:])) for size in range(_LONGEST, 0, -1))
        start = next((match for match in matches if match), len(tokens) - 1)
        period = len(tokens) - start
        return [tokens[start + step % period] for step in range(count)]


def ngram_matches(prompt: Sequence[int], answer: Sequence[int]) -> list[int]:
    """Counts, from each token of the answer on, the tokens that a proposal gets right."""
    index, text, matches = NgramIndex(), list(prompt), []
    for position, token in enumerate(answer):
        truth = answer[position : position + MAX_DRAFT_LENGTH]
        proposed = index.continuation(text, len(truth))
        matches.append(next((at for at, each in enumerate(truth) if each != proposed[at]), len(truth)))
        text.append(token)
    return matches
