"""How a draft ranks the tokens that a target chose: enough to replay any draft length and fan-out."""

from collections.abc import Sequence
from dataclasses import dataclass

TOP = 32
UNREACHABLE = 2**30
"""The rank of a token that the draft's own filters dropped."""


@dataclass(frozen=True)
class DraftTrace:
    """Has one entry for each output token within the draft's context, and none of the user's text."""

    ranks: Sequence[int]
    """0 is the draft's own choice. The scores that are ranked include the shared noise."""
    top_logprobs: Sequence[Sequence[float]]
    """The draft's `TOP` best, falling."""
    ngram_matches: Sequence[int]
    """How many tokens from here on an n-gram proposal gets right."""
