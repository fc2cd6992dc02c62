"""Makes of a row what the server makes of the same request: its token ids and its grammar."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import lru_cache
from typing import Any

from ssd_runtime.chat import Chat, ChatFormat, from_response_format
from ssd_runtime.chat.request import effort_variables
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.errors import InputError
from ssd_runtime.structured_outputs import VLLM_BACKEND_KEYS, StructuredOutputsParams

_format_of = lru_cache(1)(ChatFormat)  # building one takes a second


def as_chat(messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> Chat:
    """Returns a row's chat. Raises InputError if the server would refuse it on any model."""
    return Chat(
        messages,
        options.get("tools", ()),
        options.get("tool_choice", "auto"),
        options.get("parallel_tool_calls", True),
        _answer_form(options),
        effort_variables(options.get("reasoning_effort")) | options.get("chat_template_kwargs", {}),
    )


def encode_chat(chat: Chat, tokenizer: Tokenizer) -> tuple[list[int], StructuredOutputsParams | None]:
    written = _format_of(tokenizer).prompt(chat)
    return tokenizer.encode_rendered(written.text), written.structured_outputs


def _answer_form(options: Mapping[str, Any]) -> StructuredOutputsParams | None:
    form = from_response_format(options.get("response_format"))
    given = {
        key: value
        for key, value in options.get("structured_outputs", {}).items()
        if key not in VLLM_BACKEND_KEYS
    }
    if not given:
        return form
    if form is not None:
        raise InputError("It has both response_format and structured_outputs. Keep one.")
    if unknown := given.keys() - {each.name for each in fields(StructuredOutputsParams)}:
        raise InputError(f"structured_outputs.{min(unknown)[:40]} is not supported. Remove it.")
    return StructuredOutputsParams(**given)
