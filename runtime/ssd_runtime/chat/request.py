"""What a chat asks for, in the shapes of OpenAI's chat API, checked."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ssd_runtime.checkpoint.chat_template import checked_messages
from ssd_runtime.errors import InputError
from ssd_runtime.structured_outputs import StructuredOutputsParams

_MAX_NAME = 256
_FUNCTION_FIELDS = {
    "description": (str, "text"),
    "parameters": (Mapping, "a JSON schema"),
    "strict": (bool, "true or false"),
}


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    structured_outputs: StructuredOutputsParams | None = None
    """The form of an answer that is not a call."""
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    functions: Mapping[str, Mapping[str, Any]] = field(init=False, repr=False)
    """The functions that `tool_choice` allows, by name."""
    must_call: bool = field(init=False, repr=False)
    one_call: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.parallel_tool_calls, bool):
            raise InputError("parallel_tool_calls must be true or false.", "parallel_tool_calls")
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise InputError("structured_outputs must be a StructuredOutputsParams.", "structured_outputs")
        if not isinstance(self.template_kwargs, Mapping):
            raise InputError("chat_template_kwargs must map names to values.", "chat_template_kwargs")
        listed = _functions(self.tools)
        if listed and "tools" in self.template_kwargs:
            raise InputError("chat_template_kwargs cannot set 'tools' beside tools.", "chat_template_kwargs")
        mode, allowed = _choice(self.tool_choice, listed)
        if mode in ("required", "named") and not allowed:
            raise InputError("tool_choice requires a call, but there are no tools. List some.", "tool_choice")
        messages = [_with_calls(each, index) for index, each in enumerate(checked_messages(self.messages))]
        object.__setattr__(self, "messages", tuple(messages))
        object.__setattr__(self, "functions", {name: listed[name] for name in listed if name in allowed})
        object.__setattr__(self, "must_call", mode in ("required", "named"))
        object.__setattr__(self, "one_call", mode == "named" or not self.parallel_tool_calls)


def from_response_format(value: object) -> StructuredOutputsParams | None:
    """Reads OpenAI's `response_format`. Returns None for plain text."""
    match value:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object", **rest} if all(each is None for each in rest.values()):
            return StructuredOutputsParams(json_object=True)
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}:
            try:
                return StructuredOutputsParams(json=schema)
            except InputError as error:
                raise InputError(str(error), "response_format") from None
        case {"type": "json_schema", "json_schema": Mapping() as given} if _only_labels(given):
            return StructuredOutputsParams(json_object=True)
    raise InputError(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}.',
        "response_format",
    )


def effort_variables(effort: str | None) -> dict[str, Any]:
    """Reads OpenAI's `reasoning_effort` as a template's variables. Some have levels, and some a switch."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def _only_labels(json_schema: Mapping[str, object]) -> bool:
    """Returns False if a schema's own keys stand where its name belongs, since they would go unenforced."""
    return all(
        key in ("name", "description", "strict") or value is None for key, value in json_schema.items()
    )


def _functions(tools: object) -> dict[str, dict[str, Any]]:
    if not isinstance(tools, list | tuple):
        raise InputError("tools must be a list.", "tools")
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools):
        function = _function(tool, f"tools[{index}]")
        if (name := function["name"]) in functions:
            raise InputError(f"Two tools are named {name!r}. Give each its own name.", "tools")
        functions[name] = function
    return functions


def _function(tool: object, label: str) -> dict[str, Any]:
    """Returns a copy of a tool's function, without nulls, which a template would print."""
    name = _name_in(tool, label, "tools")
    assert isinstance(tool, Mapping)
    function = {key: value for key, value in tool["function"].items() if value is not None}
    if not (0 < len(name) <= _MAX_NAME and name.isprintable()):
        raise InputError(f"The name of {label} must be 1 to {_MAX_NAME} printable characters.", "tools")
    for key, (kind, wanted) in _FUNCTION_FIELDS.items():
        if key in function and not isinstance(function[key], kind):
            raise InputError(f"{label}.function.{key} must be {wanted}.", "tools")
    for key in ("input_schema", "inputSchema", "schema", "arguments"):  # other APIs' names
        if key in function and "parameters" not in function:
            raise InputError(f'{label}.function.{key} is not read. Name the schema "parameters".', "tools")
    if function.get("parameters", {}).get("type", "object") not in ("object", ["object"]):
        raise InputError(f'{label}.function.parameters must have the type "object".', "tools")
    try:
        copy: dict[str, Any] = json.loads(json.dumps(function, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{label} is not JSON: {error}.", "tools") from None
    return copy


def _name_in(value: object, label: str, field: str) -> str:
    match value:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
        case {"type": str(kind)} if kind != "function":
            raise InputError(f'{label} has the type {kind[:40]!r}, and only "function" is supported.', field)
    raise InputError(f'{label} must be {{"type": "function", "function": {{"name": ...}}}}.', field)


def _choice(choice: object, listed: Mapping[str, object]) -> tuple[str, set[str]]:
    """Returns the mode of a `tool_choice`, and the names that it allows."""
    match choice:
        case "none":
            return "none", set()
        case "auto" | "required":
            return str(choice), set(listed)
        case {"type": "function"}:
            mode, names = "named", [_name_in(choice, "tool_choice", "tool_choice")]
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]},
        }:
            names = [_name_in(tool, "Each of allowed_tools", "tool_choice") for tool in tools]
        case _:
            raise InputError(
                'tool_choice must be "none", "auto", "required", {"type": "function", "function": {"name": '
                '...}} or {"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}.',
                "tool_choice",
            )
    for name in names:
        if name not in listed:
            raise InputError(f"tool_choice names {name[:_MAX_NAME]!r}, which is not in tools.", "tool_choice")
    return mode, set(names)


def _with_calls(message: dict[str, Any], index: int) -> dict[str, Any]:
    """Returns the message with its calls' arguments as objects, which is what templates expect."""
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise InputError(f'The "tool_calls" of messages[{index}] must be a list.', "messages")
    if not calls:  # some templates take the key alone for a call
        return {key: value for key, value in message.items() if key != "tool_calls"}
    return message | {"tool_calls": [_past_call(call, index) for call in calls]}


def _past_call(call: object, index: int) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), **function}, **rest}:
            arguments = _past_arguments(function.get("arguments") or {}, index)
            return {**rest, "type": "function", "function": {"name": name, "arguments": arguments}}  # type: ignore[dict-item]
    raise InputError(f'Each tool call of messages[{index}] must have a "function" with a "name".', "messages")


def _past_arguments(arguments: object, index: int) -> object:
    """Returns the arguments as an object, or as text: a client may show a model its own faulty call."""
    try:
        value = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments))
    except (TypeError, ValueError, RecursionError):
        value = None
    if isinstance(value, dict):
        return value
    if isinstance(arguments, str):
        return arguments
    raise InputError(f'The "arguments" in messages[{index}] must be a JSON object, as text.', "messages")
