"""Turns the items of a request's `input` into a chat's messages."""

from collections.abc import Sequence

from ssd_tune.serve.bodies.messages import content_text
from ssd_tune.serve.bodies.parsing import unsupported
from ssd_tune.serve.errors import ApiError
from ssd_tune.serve.writing import Json

NO_STATE = "It stores no responses. Send the earlier items whole, in input."
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text")
_SHAPES = {
    "message": 'a "role" (system, developer, user or assistant) and a "content"',
    "function_call": 'a "call_id", a "name" and "arguments", all strings',
    "function_call_output": 'a "call_id" and an "output"',
}


def chat_messages(instructions: str | None, items: Sequence[object]) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for index, item in enumerate(items):
        message = _message(item, f"input[{index}]")
        if not (messages and _join_turn(messages[-1], message)):
            messages.append(message)
    return messages


def _message(item: object, param: str) -> Json:
    if not isinstance(item, dict):
        raise ApiError(400, f"{param} must be an object.", param)
    kind = item.get("type") or ("item_reference" if item.keys() == {"id"} else "message")
    match kind, item:
        case "message", {"role": "system" | "developer" | "user" | "assistant" as role, "content": content}:
            return {
                "role": role.replace("developer", "system"),
                "content": _text(content, f"{param}.content"),
            }
        case "function_call", {"call_id": str(call), "name": str(name), "arguments": str(arguments)}:
            function = {"name": name, "arguments": arguments}
            return {"role": "assistant", "tool_calls": [{"id": call, "function": function}]}
        case "function_call_output", {"call_id": str(call), "output": output}:
            return {"role": "tool", "tool_call_id": call, "content": _text(output, f"{param}.output")}
        case "reasoning", _:
            key = "content" if item.get("content") else "summary"
            return {"role": "assistant", "reasoning_content": _text(item.get(key) or "", f"{param}.{key}")}
        case "item_reference", _:
            raise unsupported(param, NO_STATE)
        case str(), _ if kind in _SHAPES:
            raise ApiError(400, f"{param} must have {_SHAPES[kind]}.", param)
    raise unsupported(param, f"It takes messages, reasoning, and function calls and outputs, not {kind}.")


def _join_turn(last: Json, message: Json) -> bool:
    """Adds a message to the last one if they are one turn, whose reasoning, text and calls are items."""
    if last["role"] == message["role"] == "system":  # many templates read only the first
        last["content"] += "\n\n" + message["content"]
    elif not last["role"] == message["role"] == "assistant" or "reasoning_content" in message:
        return False
    elif "tool_calls" in message:
        last.setdefault("tool_calls", []).extend(message["tool_calls"])
    elif last.get("content"):
        return False
    else:
        last["content"] = message["content"]
    return True


def _text(content: object, param: str) -> str:
    def chat_part(part: object) -> object:
        return part | {"type": "text"} if isinstance(part, dict) and part.get("type") in _TEXT_PARTS else part

    return content_text(list(map(chat_part, content)) if isinstance(content, list) else content, param)
