"""Turns the value of a prompt's field into turns: a text, or the messages of any known layout."""

import json
from typing import Any

from ssd_tune.workloads import layouts
from ssd_tune.workloads.other_text import holds_text
from ssd_tune.workloads.rows import RowError, Turns, is_empty, keys_named, listed, plain_name

_SPECIAL_PARTS = (*layouts.CALL_PARTS, *layouts.RESULT_PARTS, *layouts.UNSEEN_PARTS)


def role_of(value: Any) -> str | None:
    """Returns our name for the role that an object states, if it states a known one."""
    if not isinstance(value, dict):
        return None
    stated = (value[key] for key in keys_named(value, layouts.ROLE_KEYS))
    return next((layouts.ROLES.get(plain_name(role)) for role in stated if isinstance(role, str)), None)


def is_message(value: Any) -> bool:
    return role_of(value) is not None and bool(keys_named(value, layouts.CONTENT_KEYS))


def holds_messages(value: Any) -> bool:
    """Tells whether the value is a list of messages, or an object that has one at any depth."""
    if isinstance(value, dict):
        return any(map(holds_messages, value.values()))
    return isinstance(value, list) and any(map(is_message, value[:2]))


def read_turns(value: Any, path: str, left_out: list[str]) -> Turns:
    """Returns the turns that the model is to answer, and adds the text that they lack to `left_out`."""
    what = repr(path) if path else "the row"
    if isinstance(value, list) and value:
        if isinstance(value[0], dict):
            return _dialogue(value, left_out)
        if len(value) == 1:
            return read_turns(value[0], path, left_out)
        if plain_name(path.rpartition(".")[2]) in layouts.CONVERSATION_KEYS:
            left_out.append(f"{what} after the first")  # they follow answers that the file lacks
            value = value[0]
    if is_empty(value):
        raise RowError(f"{what} is empty. Give it a prompt, or remove it")
    if not isinstance(value, str):
        raise RowError(f"{what} is neither text nor a list of messages. Correct or remove it")
    return (("user", value),)


def system_text(value: Any) -> str | None:
    """Returns a system message that is given as text, as parts or as a message."""
    if isinstance(value, dict):
        value = next((value[key] for key in keys_named(value, layouts.CONTENT_KEYS)), None)
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        value = _joined(value)
    return value if isinstance(value, str) and value.strip() else None


def _dialogue(messages: list[Any], left_out: list[str]) -> Turns:
    """Returns the turns up to the user's last message. The model is to write what follows."""
    read = [
        _turn(message, number, is_alone=len(messages) == 1)
        for number, message in enumerate(messages, 1)
        if _kind(message) not in layouts.UNSEEN_PARTS or role_of(message)
    ]
    roles = [role for role, _, _ in read]
    end = max((number for number, role in enumerate(roles, 1) if role == "user"), default=0)
    if not end or not read[end - 1][1].strip():
        raise RowError("the conversation has no message from the user to answer. Add one, or remove the row")
    left_out += [f"{key!r} of a message" for _, _, unread in read[:end] for key in unread]
    if "system" in roles[end:]:
        left_out.append("a system message after the user's last")
    if roles[-1] == "tool":  # a request for the answer to a tool's result, not a finished dialogue
        left_out.append("tool turns after the user's last message")
    return tuple((role, content) for role, content, _ in read[:end])


def _turn(message: Any, number: int, is_alone: bool) -> tuple[str, str, list[str]]:
    """Returns a message's role, its text, and the keys of its other text."""
    message = message if isinstance(message, dict) else {}
    role_keys = keys_named(message, layouts.ROLE_KEYS)
    if not role_keys and (kind := _kind(message)):  # an item of Responses
        return "tool" if kind in layouts.RESULT_PARTS else "assistant", _part_text(message) or "", []
    role = role_of(message)
    if not role_keys and is_alone and keys_named(message, ("content", "parts")):  # Gemini, Arena-Hard
        role = "user"
    if role is None:
        stated = f"the role {listed([str(message[role_keys[0]])])}" if role_keys else "no 'role' or 'from'"
        raise RowError(f"message {number} has {stated}. Use system, user, assistant or tool")
    keys = keys_named(message, (*layouts.CONTENT_KEYS, *layouts.CALL_KEYS))
    key = next((key for key in keys if message[key] is not None), "")
    content = message.get(key)
    if plain_name(key) in layouts.CALL_KEYS:
        content = _as_json(content)
    elif isinstance(content, list | dict):
        parts = content if isinstance(content, list) else [content]
        if parts and all(_kind(part) in layouts.RESULT_PARTS for part in parts):
            role = "tool"  # Anthropic, Gemini and Bedrock send a tool's result as the user
        content = _joined(parts)
    if not isinstance(content, str):
        raise RowError(f"message {number} has no content, or content that is not text. Remove it")
    others = (other for other in message if other != key and other not in role_keys)
    return role, content, [other for other in others if holds_text(other, message[other])]


def _kind(part: Any) -> str | None:
    """Returns the kind of a part that is a tool's call or result, or that no prompt shows."""
    if not isinstance(part, dict):
        return None
    names = [part["type"]] if isinstance(part.get("type"), str) else part
    return next((name for name in map(plain_name, names) if name in _SPECIAL_PARTS), None)


def _joined(parts: list[Any]) -> str | None:
    """Returns the text of a message's parts, or None if one of them is an image or the like."""
    texts = [_part_text(part) for part in parts if _kind(part) not in layouts.UNSEEN_PARTS]
    return None if None in texts else "\n".join(text or "" for text in texts)


def _part_text(part: Any) -> str | None:
    if isinstance(part, dict):
        if kind := _kind(part):
            return _tool_text(next((part[key] for key in keys_named(part, (kind,))), part))
        keys = keys_named(part, ("text", "value", "content") if part.get("type") == "text" else ("text",))
        part = part[keys[0]] if keys else None
    return part if isinstance(part, str) else None


def _tool_text(tool: Any) -> str:
    """Returns the text that a tool's call or result holds, or else all of it as JSON."""
    keys = keys_named(tool, ("content", "output", "value")) if isinstance(tool, dict) else ()
    content = tool[keys[0]] if keys else None
    text = _joined(content) if isinstance(content, list) else content
    return text if isinstance(text, str) else _as_json(tool)


def _as_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
