"""Rewrites a chat's messages so that the model's template keeps its tools, calls and results."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ssd_runtime.chat.formats import DESCRIPTION, RESULT, CallFormat

Message = Mapping[str, Any]


def with_description(
    messages: Sequence[Message], functions: Iterable[Mapping[str, Any]], keeps_system: bool
) -> list[Message]:
    """Describes the functions in the system message, or else at the start of the first message."""
    shown = [{key: value for key, value in each.items() if key != "strict"} for each in functions]
    text = DESCRIPTION.format(functions="\n".join(json.dumps(each, ensure_ascii=False) for each in shown))
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": _joined(first["content"], text)}, *rest]
    if keeps_system:
        return [{"role": "system", "content": text}, *messages]
    return [{**first, "content": _joined(text, first["content"])}, *rest]


def calls_as_text(messages: Iterable[Message], calls: CallFormat) -> Iterator[Message]:
    for message in messages:
        if "tool_calls" in message:
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            yield rest | {"content": _joined(message["content"], calls.write(message["tool_calls"]))}
        else:
            yield message


def one_call_a_turn(messages: Iterable[Message]) -> Iterator[Message]:
    """Splits a message with several calls, which a template of single calls refuses."""
    for message in messages:
        for index, call in enumerate(message.get("tool_calls", ())):
            yield {**message, "tool_calls": [call], "content": "" if index else message["content"]}
        if "tool_calls" not in message:
            yield message


def with_short_ids(messages: Iterable[Message]) -> Iterator[Message]:
    """Gives each call an id of nine letters and digits, since Mistral's templates refuse any other."""

    def short(name: object) -> str:
        return hashlib.sha256(ascii(name).encode()).hexdigest()[:9]

    for message in messages:
        if "tool_calls" in message:
            yield {**message, "tool_calls": [{**c, "id": short(c.get("id"))} for c in message["tool_calls"]]}
        elif message["role"] == "tool":
            yield {**message, "tool_call_id": short(message.get("tool_call_id"))}
        else:
            yield message


def results_as_text(messages: Iterable[Message]) -> Iterator[Message]:
    """Joins each run of results, and a user's message after it, since roles may have to alternate."""
    run: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            run.append(RESULT.format(content=message["content"]))
            continue
        if run and message["role"] == "user":
            message = {**message, "content": _joined(*run, message["content"])}
        elif run:
            yield {"role": "user", "content": _joined(*run)}
        yield message
        run = []
    if run:
        yield {"role": "user", "content": _joined(*run)}


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
