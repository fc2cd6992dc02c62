"""Compiles a model's grammars on its callers' threads, and remembers the latest that passed their trial."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from ssd_runtime.errors import InputError
from ssd_runtime.grammar.matcher import GrammarMatcher, new_matcher
from ssd_runtime.grammar.sources import lark_reasoning
from ssd_runtime.grammar.trial import refusal, tried_grammar
from ssd_runtime.grammar.vocabulary import model_vocabulary
from ssd_runtime.structured_outputs import StructuredOutputsParams

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from ssd_runtime.checkpoint.tokenizer import Tokenizer

_KEPT = 128


class GrammarCompiler:
    """Gives a matcher for each request's grammar. Threads may share it, and it starts at first use."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Iterable[int]) -> None:
        self._tokenizer, self._size = tokenizer, vocabulary
        self._end_tokens = sorted({token for token in end_tokens if token < vocabulary})
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._tried = lru_cache(_KEPT)(self._try)

    def prepare(self) -> LLTokenizer:
        """Builds llguidance's vocabulary once. That holds the GIL for about 0.3 s for 50,000 tokens."""
        if not self._end_tokens:
            raise refusal(f"the model {self._tokenizer.name} names no end token, so no output could end")
        with self._lock:
            try:
                if self._vocabulary is None:
                    self._vocabulary = model_vocabulary(self._tokenizer, self._size, self._end_tokens)
            except ImportError:
                message = "Structured output needs llguidance. Run `pip install 'ssd-tune[serve]'`."
                raise InputError(message, "structured_outputs") from None
            return self._vocabulary

    def matcher(self, params: StructuredOutputsParams) -> GrammarMatcher:
        """Returns a matcher at the start of an output. Raises InputError if the grammar cannot be used."""
        grammar, can_pop = self._tried(params)
        return GrammarMatcher(partial(new_matcher, self.prepare(), grammar), self._end_tokens, can_pop)

    def _try(self, params: StructuredOutputsParams) -> tuple[str, bool]:
        vocabulary = self.prepare()
        reasoning = lark_reasoning(*params.reasoning, self._tokenizer) if params.reasoning else None
        grammar = tried_grammar(params, reasoning, self._size, self._tokenizer.special_tokens)
        try:
            probe = new_matcher(vocabulary, grammar)
        except ValueError as error:
            raise refusal(str(error)) from None
        probe.consume_token(len(probe.compute_logit_bias().rstrip(b"\0")) - 1)  # the last legal token
        return grammar, probe.rollback(1)
