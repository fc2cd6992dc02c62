"""Follows one output through its grammar: which tokens may come next, and which must."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from llguidance import LLMatcher, LLTokenizer
    from numpy.typing import NDArray

_FREE_SECONDS, _SECONDS_A_TOKEN = 1.0, 0.025  # of the engine's thread; a usual mask takes 0.05 ms


def new_matcher(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """Compiles the grammar and finds its first mask, without the GIL. Raises ValueError if either fails."""
    from llguidance import LLMatcher, LLParserLimits

    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


def children_of(parents: Sequence[int]) -> list[list[int]]:
    """Returns each node's children in a tree whose root is 0, and whose node n has `parents[n - 1]`."""
    children: list[list[int]] = [[] for _ in range(len(parents) + 1)]
    for node, parent in enumerate(parents, 1):
        children[parent].append(node)
    return children


class GrammarMatcher:
    """`commit` follows the output. `push` and `pop` try proposed tokens, and must be used in pairs."""

    def __init__(self, compile_: Callable[[], LLMatcher], end_tokens: Collection[int], can_pop: bool) -> None:
        # Copies of a matcher share their lexer, and so its errors. Each output compiles its own.
        self._compile, self._matcher, self._end_tokens = compile_, compile_(), end_tokens
        self._committed: list[int] = []
        self.can_pop = can_pop
        """False after `recover`, and for Lark's `stop=` and `max_tokens=`, which llguidance cannot undo."""
        self.ended = False
        """Whether an end token has come. Under `ignore_eos`, the text after it is free."""
        self._seconds_left = _FREE_SECONDS

    @property
    def error(self) -> str | None:
        """Why the output cannot go on. The latest masks are then wrong."""
        if self._seconds_left < 0:
            return f"it takes over {1000 * _SECONDS_A_TOKEN:g} ms a token, which would hold up other requests"
        return self._matcher.get_error().partition("\n")[0] or None

    def commit(self, token: int) -> None:
        self.ended = self.ended or token in self._end_tokens
        if not self.ended:
            self._matcher.consume_token(token)
            self._committed.append(token)
            self._seconds_left = min(self._seconds_left + _SECONDS_A_TOKEN, _FREE_SECONDS)

    def recover(self) -> bool:
        """Undoes an error that a proposal may have caused, and ends proposals. Returns whether it did."""
        if not (self.can_pop and self.error):
            return False
        self._matcher, self.can_pop, self._seconds_left = self._compile(), False, _FREE_SECONDS
        self._matcher.consume_tokens(self._committed)
        return True

    def push(self, token: int) -> bool:
        """Goes on by this token, unless it is illegal or ends the grammar."""
        return token not in self._end_tokens and self._matcher.try_consume_tokens([token]) == 1

    def pop(self) -> None:
        self._matcher.rollback(1)

    def forced(self) -> int | None:
        """Returns the one token that may come next, if the grammar spells it out."""
        return next(iter(self._matcher.compute_ff_tokens()), None)

    def forced_along(self, tokens: Sequence[int]) -> list[bool]:
        """Commits an output's tokens, and returns which of them a proposal would have been given."""
        forced = []
        for token in tokens:
            forced.append(self.can_pop and not self.ended and self.forced() == token)
            self.commit(token)
        return forced

    def write_masks(self, tokens: Sequence[int], parents: Sequence[int], masks: NDArray[np.int32]) -> None:
        """Writes what may follow the output, then each node of a proposal. After an end, anything may."""
        children = children_of(parents)

        def visit(node: int) -> None:
            self._matcher.unsafe_compute_mask_ptr(masks[node].ctypes.data, masks[node].nbytes)
            for child in children[node]:
                if self.push(tokens[child - 1]):
                    visit(child)
                    self.pop()

        masks.fill(-1)
        with self.timed():
            visit(0)

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Counts the block's processor time against the grammar's allowance."""
        start = time.thread_time()
        yield
        self._seconds_left -= time.thread_time() - start
