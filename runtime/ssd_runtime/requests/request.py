"""A request's state, from its arrival to its last token."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from ssd_runtime.errors import EngineError
from ssd_runtime.grammar.matcher import GrammarMatcher
from ssd_runtime.outputs import Delta
from ssd_runtime.requests.outputs import OutputProcessor
from ssd_runtime.requests.scheduled import Scheduled, page_key
from ssd_runtime.steps.segment import Segment

_ids = count()


@dataclass(eq=False, slots=True)
class Request(Scheduled):
    tokens: list[int]
    settings: bytes
    sampled: bool
    output: OutputProcessor
    deliver: Callable[[Delta | EngineError], None]
    biases: bytes = b""
    grammar: GrammarMatcher | None = None
    prediction: Sequence[int] = ()
    id: int = field(default_factory=lambda: next(_ids))
    arrival: float = field(default_factory=time.perf_counter)
    page_keys: list[bytes] = field(default_factory=list)
    """The prefix cache's key for each full page of `tokens`, as far as they were needed."""

    @property
    def active_grammar(self) -> GrammarMatcher | None:
        return None if self.grammar is None or self.grammar.ended else self.grammar

    @property
    def reusable(self) -> int:
        scored = self.output.prompt_logprobs
        return len(scored if scored and not self.output.length else self.tokens) - 1

    @property
    def tokens_left(self) -> int:
        return self.output.max_tokens - self.output.length

    def page_key(self, index: int, page_size: int) -> bytes:
        keys = self.page_keys
        for start in range(len(keys) * page_size, (index + 1) * page_size, page_size):
            keys.append(page_key(keys[-1] if keys else b"", self.tokens[start : start + page_size]))
        return keys[index]

    def segment(self, start: int, end: int) -> Segment:
        return Segment(self.tokens[start:end], start, self.block_table, self.settings)
