"""Finds how much of each prompt a server's prefix cache would hold."""

from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence

Tokens = tuple[int, ...]
_COMMON_SHARE, _FEWEST_COMMON = 0.05, 3  # of the distinct prompts


def common_prefixes(prompts: Iterable[Tokens]) -> dict[Tokens, int]:
    """Returns the length of each prompt's longest prefix that many others have too."""
    ordered = sorted(set(prompts))
    lengths, many = [0] * len(ordered), max(_FEWEST_COMMON, round(_COMMON_SHARE * len(ordered)))
    for first in range(len(ordered) - many + 1):
        length = _matching(ordered[first], ordered[first + many - 1])
        lengths[first : first + many] = (max(length, each) for each in lengths[first : first + many])
    return {prompt: min(length, len(prompt) - 1) for prompt, length in zip(ordered, lengths, strict=True)}


def earlier_prefixes(prompts: Iterable[Tokens]) -> Iterator[int]:
    """Yields the length of each prompt's longest prefix that an earlier one has. Its last token never is."""
    ordered: list[Tokens] = []
    for prompt in prompts:
        at = bisect(ordered, prompt)
        length = max((_matching(prompt, each) for each in ordered[max(0, at - 1) : at + 1]), default=0)
        if length < len(prompt):
            ordered.insert(at, prompt)
        yield min(length, len(prompt) - 1)


def earlier_blocks(prompts: Iterable[Sequence[int]]) -> Iterator[int]:
    """Yields how many of each prompt's first blocks an earlier one has."""
    seen: set[int] = set()
    for blocks in prompts:
        yield next((at for at, block in enumerate(blocks) if block not in seen), len(blocks))
        seen.update(blocks)


def _matching(first: Tokens, second: Tokens) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (ours, theirs) in pairs if ours != theirs), min(len(first), len(second)))
