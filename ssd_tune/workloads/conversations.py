"""Finds the turns that the model is to answer in a row of any common layout."""

import json
from typing import Any

from ssd_runtime.validation import did_you_mean
from ssd_tune.workloads.rows import (
    CONVERSATION_KEYS,
    JSON_DECODER,
    LOOSE_KEYS,
    PROMPT_KEYS,
    RowError,
    listed,
    plain_name,
)

Turns = tuple[tuple[str, str], ...]
_ROLES = {"user": "user", "human": "user", "system": "system", "developer": "system"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant")
_ROLES |= dict.fromkeys(("tool", "function", "observation"), "tool")


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    names = set(map(plain_name, value))
    return {"role", "content"} <= names or {"from", "value"} <= names


class ConversationReader:
    """Reads the rows of one file, in order. It remembers the first row's key, to check the others."""

    def __init__(self, field: str | None) -> None:
        self._field = field
        self._first_key: str | None = None

    def read(self, row: Any) -> Turns:
        if not isinstance(row, dict):
            return _turns(row, "")
        key, value = self._named(row, self._field) if self._field else self._recognised(row)
        if isinstance(value, dict):  # as in OpenAI's batch files, whose `body` is the request
            return self.read(value) if not self._field else ConversationReader(None).read(value)
        turns = _turns(value, key)
        strings = {name: item for name, item in row.items() if isinstance(item, str)}
        texts = {plain_name(name): text for name, text in strings.items() if text.strip()}
        if plain_name(key) == "instruction" and "input" in texts and isinstance(value, str):  # Alpaca
            turns = (("user", f"{value}\n\n{texts['input']}"),)
        if "system" in texts and plain_name(key) != "system" and turns[0][0] != "system":
            turns = (("system", texts["system"]), *turns)
        return turns

    def _named(self, row: dict[str, Any], field: str) -> tuple[str, Any]:
        keys = [field] if field in row else [key for key in row if plain_name(key) == plain_name(field)]
        if len(keys) > 1:
            raise RowError(f"workload.field={field} could mean any of {listed(keys)}. Spell it exactly")
        if keys:
            return keys[0], row[keys[0]]
        outer, _, rest = field.partition(".")
        if rest and isinstance(inner := self._named(row, outer)[1], dict):
            return self._named(inner, rest)
        raise RowError(f"the row has no {field!r}. {did_you_mean(field, list(row)[:20])[:-1]}")

    def _recognised(self, row: dict[str, Any]) -> tuple[str, Any]:
        known = [key for key in row if plain_name(key) in PROMPT_KEYS]
        known = [key for key in known if row[key] not in (None, "")] or known[:1]
        if {"prompt", "instruction"}.intersection(map(plain_name, known)):
            known = [key for key in known if plain_name(key) not in LOOSE_KEYS]
        if not known and isinstance(row.get("body"), dict):
            return "body", row["body"]
        keys = known or [key for key, value in row.items() if isinstance(value, str | list)]
        if len(keys) > 1:
            raise RowError(f"any of {listed(keys)} could be the prompt. Add workload.field=NAME")
        if not keys:
            raise RowError(f"the row holds no prompt; its keys are {listed(row)}. Correct or remove it")
        # A key that we do not know is taken for the prompt's only if every row uses it.
        self._first_key = self._first_key or keys[0]
        names = {plain_name(self._first_key), plain_name(keys[0])}
        if len(names) > 1 and not names.issubset(PROMPT_KEYS):
            raise RowError(
                f"the row has {keys[0]!r} where the first row has {self._first_key!r}. Correct or remove "
                "the wrong one"
            )
        return keys[0], row[keys[0]]


def _turns(value: Any, key: str) -> Turns:
    if isinstance(value, str) and plain_name(key) in CONVERSATION_KEYS and value.lstrip().startswith("["):
        try:
            value = JSON_DECODER.decode(value)  # a table's cell
        except ValueError:
            raise RowError(f"{key!r} is not a valid JSON list. Correct or remove the row") from None
    if isinstance(value, list) and value:
        if isinstance(value[0], dict):
            return _dialogue(value)
        if plain_name(key) in CONVERSATION_KEYS or len(value) == 1:
            value = value[0]  # MT-Bench: the later questions follow answers that we do not have
    what = repr(key) if key else "the row"
    if value in (None, []) or (isinstance(value, str) and not value.strip()):
        raise RowError(f"{what} is empty. Give it a prompt, or remove it")
    if not isinstance(value, str):
        raise RowError(f"{what} is neither text nor a list of messages. Correct or remove it")
    return (("user", value),)


def _dialogue(messages: list[Any]) -> Turns:
    """Returns the turns up to the user's last message. The model is to write what follows."""
    turns = [_turn(message, number) for number, message in enumerate(messages, 1)]
    while turns and turns[-1][0] != "user":
        turns.pop()
    if not turns or not turns[-1][1].strip():
        raise RowError("the conversation has no message from the user to answer. Add one, or remove the row")
    return tuple(turns)


def _turn(message: Any, number: int) -> tuple[str, str]:
    fields = {plain_name(key): value for key, value in message.items()} if isinstance(message, dict) else {}
    role = fields.get("role", fields.get("from"))
    if not isinstance(role, str):
        raise RowError(f"message {number} has no 'role' or 'from'. Correct or remove the row")
    if plain_name(role) not in _ROLES:
        raise RowError(f"message {number} has the role {listed([role])}. Use system, user, assistant or tool")
    content = fields.get("content", fields.get("value"))
    if content is None and "tool_calls" in fields:
        content = json.dumps(fields["tool_calls"], sort_keys=True)
    if isinstance(content, list):
        parts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "\n".join(parts) if all(isinstance(part, str) for part in parts) else None
    if not isinstance(content, str):
        raise RowError(f"message {number} has no content, or content that is not text. Remove it")
    return _ROLES[plain_name(role)], content
