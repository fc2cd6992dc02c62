"""Turns a caller's prompts into requests, or refuses them at once."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from ssd_kernels.settings import MAX_BANNED, pack_settings
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.errors import EngineError, InputError
from ssd_runtime.grammar.compiler import GrammarCompiler
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.outputs import Delta
from ssd_runtime.requests.outputs import OutputProcessor
from ssd_runtime.requests.request import Request
from ssd_runtime.sampling_params import SamplingParams
from ssd_runtime.spec import Capacity
from ssd_runtime.steps.constraints import pack_biases

Prompt = str | Sequence[int]
_GREEDY_BELOW = 1e-5  # dividing by less would overflow


class InputProcessor:
    def __init__(self, config: ModelConfig, capacity: Capacity, tokenizer: Tokenizer | None) -> None:
        self.config, self.capacity, self.tokenizer = config, capacity, tokenizer
        ends = tokenizer.with_end_token(config.end_tokens) if tokenizer else config.end_tokens
        self._end_tokens = ends
        self._grammars = GrammarCompiler(tokenizer, config.vocabulary, ends) if tokenizer else None

    def request(
        self, prompt: Prompt, params: SamplingParams, deliver: Callable[[Delta | EngineError], None]
    ) -> Request:
        tokens = self._tokens(prompt)
        ends = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self._end_tokens)}
        if params.stop_strings and self.tokenizer is None:
            raise InputError("This model has no tokenizer, so use stop_token_ids, not stop.", "stop")
        text_stream = self.tokenizer.stream(tokens) if self.tokenizer else None
        output = OutputProcessor(params, self._max_tokens(len(tokens), params), ends, text_stream)
        sampled = params.temperature >= _GREEDY_BELOW
        settings = pack_settings(
            temperature=params.temperature if sampled else 0,
            top_p=max(params.top_p, 1e-30),
            min_p=params.min_p,
            repetition=params.repetition_penalty,
            presence=params.presence_penalty,
            frequency=params.frequency_penalty,
            top_k=params.top_k if 0 < params.top_k < self.config.vocabulary else 0,
            seed=secrets.randbits(64) if params.seed is None else int(params.seed),
            prompt_length=len(tokens),
            ban_until=len(tokens) + params.min_tokens,
            banned=self._banned(ends) if params.min_tokens else (),
        )
        self._check_ids(params.logit_bias or (), "logit_bias")
        biases = pack_biases(params.logit_bias) if params.logit_bias else b""
        prediction = () if params.prediction is None else self._prediction(params.prediction)
        grammar = self.grammars.matcher(params.structured_outputs) if params.structured_outputs else None
        return Request(tokens, settings, sampled, output, deliver, biases, grammar, prediction)

    @property
    def grammars(self) -> GrammarCompiler:
        if self._grammars is None:
            raise InputError("This model has no tokenizer, which a grammar needs.", "structured_outputs")
        return self._grammars

    def _tokens(self, prompt: Prompt) -> list[int]:
        prompt = self._encoded(prompt, "prompt")
        if not prompt:
            raise InputError("The prompt is empty. Give at least one token.", "prompt")
        if len(prompt) >= self.capacity.max_context:
            raise InputError(
                f"The prompt has {len(prompt)} tokens, but the context holds {self.capacity.max_context}, "
                "output included. Shorten the prompt, or raise max_context if the model allows it.",
                "prompt",
            )
        self._check_ids(prompt, "prompt")
        return list(map(int, prompt))

    def _prediction(self, prediction: Prompt) -> list[int]:
        """Returns the prediction's tokens, as many as an output could have."""
        tokens = self._encoded(prediction, "prediction")[: self.capacity.max_context]
        self._check_ids(tokens, "prediction")
        return list(map(int, tokens))

    def _encoded(self, text: Prompt, field: str) -> Sequence[int]:
        if not isinstance(text, Sequence) or isinstance(text, bytes):
            kind = type(text).__name__
            raise InputError(f"A {field} is a string or a list of token ids, not {kind}.", field)
        if not isinstance(text, str):
            return text
        if (tokenizer := self.tokenizer) is None:
            raise InputError(f"This model has no tokenizer. Give the {field} as token ids.", field)
        return tokenizer.encode(text) if field == "prompt" else tokenizer.encode_rendered(text, field)

    def _check_ids(self, tokens: Iterable[int], field: str) -> None:
        for token in tokens:
            if not isinstance(token, Integral) or not 0 <= int(token) < self.config.vocabulary:
                raise InputError(
                    f"{token!r} is not a token id. Use integers from 0 to {self.config.vocabulary - 1}.",
                    field,
                )

    def _max_tokens(self, prompt: int, params: SamplingParams) -> int:
        """Returns the output's limit, cut to the context. Refuses an output that the KV pool would cut."""
        in_context = self.capacity.max_context - prompt
        slots = self.capacity.kv_slots
        in_pool = slots + 1 - prompt  # the last token needs no slot
        wanted = min(in_context, params.max_tokens or max(in_pool, 1))
        if wanted > in_pool:
            raise InputError(
                f"{prompt} prompt tokens and an output of {wanted} can never fit the KV pool of {slots}. "
                "Shorten the prompt, lower max_tokens or raise kv_pages.",
                "max_tokens" if in_pool > 0 else "prompt",
            )
        return wanted

    def _banned(self, ends: set[int]) -> list[int]:
        banned = sorted(token for token in ends if token < self.config.vocabulary)
        limit = min(MAX_BANNED, self.config.vocabulary - 1)
        if len(banned) > limit:
            raise InputError(
                f"min_tokens can hold back {limit} end tokens, not {len(banned)}. Give fewer stop_token_ids.",
                "stop_token_ids",
            )
        return banned


def as_prompts(prompts: Any) -> list[Prompt]:
    """Returns a list of prompts. A string, or a flat list, array or tensor of token ids, is one prompt."""
    several = hasattr(prompts, "__iter__") and not isinstance(prompts, str | bytes | Mapping)
    given: Any = prompts if several else [prompts]
    items = [each.tolist() if hasattr(each, "tolist") else each for each in given]
    return [items] if several and items and isinstance(items[0], int) else items
