"""Writes the grammar of a reply that may, or must, call tools."""

import json
from collections.abc import Mapping
from typing import Any

from ssd_runtime.chat.formats import CallFormat
from ssd_runtime.chat.request import Chat
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.errors import InputError
from ssd_runtime.grammar.sources import lark_choice_or_regex, lark_json, lark_lazy, lark_literal, lark_text
from ssd_runtime.structured_outputs import StructuredOutputsParams

MAX_CALLS = 8  # a small model may otherwise repeat a call until max_tokens
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


def needs_grammar(chat: Chat) -> bool:
    strict = any(function.get("strict") for function in chat.functions.values())
    return bool(chat.functions) and (chat.must_call or strict or chat.structured_outputs is not None)


def reply_grammar(chat: Chat, calls: CallFormat, tokenizer: Tokenizer) -> StructuredOutputsParams:
    marker, start, end = (lark_text(text, tokenizer) for text in (calls.marker, calls.start, calls.end))
    more = ""
    if calls.between is not None and not chat.one_call:
        more = f"({lark_text(calls.between, tokenizer)} call){{0,{MAX_CALLS - 1}}}"
    if chat.must_call:
        rules = [f"start: {marker} calls"]
    elif chat.structured_outputs is not None:
        indent = bool(calls.marker)  # a call that starts as the answer does must be spaced alike
        rules = [f"start: {marker} calls | answer", f"answer: {_answer(chat.structured_outputs, indent)}"]
    elif calls.marker:
        lazy = lark_lazy(calls.marker not in tokenizer.special_tokens.values())  # the first marker ends it
        rules = ["start: TEXT | opening calls", f"opening{lazy}: TEXT {marker}", "TEXT: /(?s:.*)/"]
    else:
        rules = ["start: calls | TEXT", r'TEXT: /(?s:.*)/ & ~/\s*\{\s*"(name|type)"(?s:.*)/']
    rules.append(f"calls: {start} call {more} {end}")
    rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(chat.functions))))
    for index, (name, function) in enumerate(chat.functions.items()):
        head = _head(name, calls, beside_json=chat.structured_outputs is not None)
        try:
            rules.append(f'call_{index}: {head} {lark_json(_arguments(function))} "}}"')
        except (ValueError, RecursionError) as error:
            raise InputError(f"The parameters of tools[{index}] cannot be used: {error}.", "tools") from None
    try:
        return StructuredOutputsParams(grammar="\n".join(rules))
    except InputError as error:
        raise InputError(str(error), "tools") from None


def _head(name: str, calls: CallFormat, beside_json: bool) -> str:
    """Returns Lark for a call up to its arguments.

    llguidance's lexer keeps only the longest match. So a call that starts like a JSON answer must be cut
    where JSON is, and one that starts like free text must not be cut.
    """
    quoted = json.dumps(name, ensure_ascii=False)
    pieces = ["{", '"name"', ": ", quoted, ", ", f'"{calls.arguments_key}"', ": "]
    return " ".join(map(lark_literal, pieces)) if beside_json else lark_literal("".join(pieces))


def _arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the schema of a function's arguments. One that only lists properties takes no others."""
    schema = {"type": "object", **function.get("parameters", {})}
    listed, required = schema.get("properties", {}), schema.get("required", [])
    well_formed = isinstance(listed, dict) and isinstance(required, list)  # llguidance reports the rest
    if well_formed and schema.keys() <= _PLAIN_OBJECT and all(str(name) in listed for name in required):
        free_form = "properties" not in schema and "type" in function.get("parameters", {})
        schema["additionalProperties"] = free_form
    return schema


def _answer(params: StructuredOutputsParams, indent: bool) -> str:
    if rule := lark_choice_or_regex(params):
        return rule
    if params.grammar is not None:
        raise InputError(
            'structured_outputs.grammar cannot be combined with tools. Set tool_choice to "none", or use '
            "json, regex or choice.",
            "structured_outputs",
        )
    try:
        schema = json.loads(params.json) if isinstance(params.json, str) else {"type": "object"}
        return lark_json(schema, params.whitespace_pattern, indent and not params.disable_any_whitespace)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The schema cannot be used: {error}.", "structured_outputs") from None
