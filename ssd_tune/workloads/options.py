"""Reads a request's tools, output format and template variables, as OpenAI's chat API would have them."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ssd_tune.workloads import layouts
from ssd_tune.workloads.fields import is_text_settings, parsed_cell
from ssd_tune.workloads.rows import RowError, is_empty, keys_named, listed, plain_name, value_named

Options = dict[str, Any]
Holders = Sequence[tuple[Mapping[str, Any], str]]
"""The objects around a prompt, outermost first, with their keys' prefixes."""

_CHOICES = {"any": "required", "validated": "auto", "mode_unspecified": "auto"}
_TYPE_IN_CAPITALS = re.compile("OBJECT|ARRAY|STRING|INTEGER|NUMBER|BOOLEAN|NULL")
_ALSO_IN_DATA_SETS = ("function_call", "output_format", "reasoning")  # as text that only looks like JSON
_DEFAULTS = {"tool_choice": "auto", "parallel_tool_calls": True, "response_format": {"type": "text"}}


class _OtherMeaning(Exception):
    """A field has an option's name but holds something else, as a column of tools' names does."""


def read_options(holders: Holders, read: list[str], left_out: list[str]) -> Options:
    """Returns the options that change a prompt or its answer, and adds their paths to `read`."""
    options: Options = {}
    for holder, prefix in holders:  # so the nearest to the prompt wins
        if not keys_named(holder, layouts.OPTION_KEYS):
            continue
        for names, reader in _READERS.items():
            path, value = _follow(holder, names.split("."))
            if is_empty(value) or prefix + path in read:
                continue
            try:
                found = reader(value)
            except _OtherMeaning:
                left_out.append(listed([prefix + path]))
                continue
            if found := {key: each for key, each in found.items() if each != _DEFAULTS.get(key)}:
                options |= found
                read.append(prefix + path)
    if "tools" not in options:
        options.pop("parallel_tool_calls", None)
        if options.get("tool_choice") == "none":
            del options["tool_choice"]
    return dict(sorted(options.items()))


def _follow(value: Any, names: list[str]) -> tuple[str, Any]:
    """Returns a path as the row spells it, and its value. That is None if the row has no such path."""
    keys = []
    for name in names:
        if not isinstance(value, Mapping) or not (found := keys_named(value, (name,))):
            return "", None
        keys.append(key := found[0])
        try:
            is_prompt = name == "text" and not is_text_settings(value, key)
            value = None if is_prompt else parsed_cell(value[key], key)
        except RowError:
            if name not in _ALSO_IN_DATA_SETS:
                raise
            return "", None
    return ".".join(keys), value


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _OtherMeaning
    return value


def _tools(value: Any) -> Options:
    tools = []
    for number, tool in enumerate(map(_object, value if isinstance(value, list) else [value]), 1):
        declared = value_named(tool, ("function_declarations",))  # Gemini
        if isinstance(declared, list):
            tools += [_tool(_with_json_types(each), number) for each in declared]
        elif not keys_named(tool, ("cache_point",)):
            tools.append(_tool(tool, number))
    return {"tools": tools} if tools else {}


def _tool(tool: Any, number: int) -> dict[str, Any]:
    if isinstance(tool, dict) and isinstance(tool.get("function"), dict):
        return {"type": "function", **tool}
    tool = value_named(tool, ("tool_spec",)) or tool  # Bedrock
    name, schema = value_named(tool, ("name",)), value_named(tool, layouts.PARAMETERS_KEYS)
    if name is None or (schema is None and tool.get("type") not in (None, "function")):
        raise RowError(f"tool {number} is not a function with a name, and only those are served. Remove it")
    if isinstance(schema, dict) and list(schema) == ["json"]:  # Bedrock
        schema = schema["json"]
    function = {"name": name, "description": tool.get("description"), "parameters": schema}
    function["strict"] = tool.get("strict")
    return {"type": "function", "function": {key: each for key, each in function.items() if each is not None}}


def _with_json_types(schema: Any) -> Any:
    """Returns the schema with Gemini's types, such as OBJECT, in lower case."""
    if isinstance(schema, list):
        return list(map(_with_json_types, schema))
    if not isinstance(schema, dict):
        return schema
    kind, rest = schema.get("type"), {key: _with_json_types(value) for key, value in schema.items()}
    return rest | {"type": kind.lower()} if _TYPE_IN_CAPITALS.fullmatch(str(kind)) and kind else rest


def _named(name: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}


def _allowed(mode: Any, names: list[Any]) -> Options:
    allowed = {"mode": mode, "tools": list(map(_named, names))}
    return {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}


def _tool_choice(value: Any) -> Options:
    if isinstance(value, str):
        return {"tool_choice": _CHOICES.get(value.strip().lower(), value.strip().lower())}
    choice, serial = _object(value), {}
    if choice.get("disable_parallel_tool_use"):  # Anthropic
        serial = {"parallel_tool_calls": False}
    if name := choice.get("name") or value_named(choice.get("tool"), ("name",)):
        return serial | {"tool_choice": _named(name)}
    if choice.get("type") == "allowed_tools" and isinstance(choice.get("tools"), list):  # Responses
        return _allowed(choice.get("mode"), [value_named(tool, ("name",)) for tool in choice["tools"]])
    kind = choice.get("type") or next(iter(choice))  # Bedrock's is the only key
    return serial | (_tool_choice(kind) if kind in ("auto", "any", "none") else {"tool_choice": choice})


def _function_call(value: Any) -> Options:
    """Reads OpenAI's earlier `tool_choice`. A data set may give the expected call under this name."""
    is_choice = value in ("auto", "none") or (isinstance(value, dict) and list(value) == ["name"])
    return _tool_choice(value) if is_choice else {}


def _calling_config(value: Any) -> Options:
    choice = _tool_choice(str(value_named(_object(value), ("mode",)) or "auto"))
    names = value_named(value, ("allowed_function_names",))
    if not isinstance(names, list):
        return choice
    if len(names) == 1 and choice["tool_choice"] == "required":
        return {"tool_choice": _named(names[0])}
    return _allowed(choice["tool_choice"], names)


def _parallel(value: Any) -> Options:
    cell = {"true": True, "false": False}.get(plain_name(value), value) if isinstance(value, str) else value
    return {"parallel_tool_calls": cell}


def _response_format(value: Any) -> Options:
    """Reads the chat API's form, and the flat one of Responses and Anthropic."""
    if _object(value).get("type") == "json_schema" and "schema" in value:
        flat = {key: each for key, each in value.items() if key != "type"}
        value = {"type": "json_schema", "json_schema": {"name": "answer", **flat}}
    return {"response_format": value}


def _output_format(value: Any) -> Options:
    """Reads Anthropic's schema. Data sets use the same name for a description of the answer."""
    return _response_format(value) if value_named(value, ("type",)) == "json_schema" else {}


def _generation_config(value: Any) -> Options:
    if schema := value_named(value, ("response_json_schema", "response_schema")):
        return _response_format({"type": "json_schema", "schema": _with_json_types(schema)})
    is_json = value_named(value, ("response_mime_type",)) == "application/json"
    return {"response_format": {"type": "json_object"}} if is_json else {}


def _structured_outputs(value: Any) -> Options:
    given = {key: each for key, each in _object(value).items() if each is not None and each is not False}
    return {"structured_outputs": given or None}


def _effort(value: Any) -> Options:
    return {"reasoning_effort": value}


def _template_kwargs(value: Any) -> Options:
    return {"chat_template_kwargs": _object(value)}


# By path. Each path's first name is in `layouts.OPTION_KEYS`.
_READERS: dict[str, Callable[[Any], Options]] = {
    "functions": _tools,  # OpenAI's earlier names
    "function_call": _function_call,
    "tools": _tools,
    "tool_choice": _tool_choice,
    "parallel_tool_calls": _parallel,
    "response_format": _response_format,
    "text.format": _response_format,  # Responses
    "output_format": _output_format,  # Anthropic
    "output_config.format": _output_format,
    "tool_config.tools": _tools,  # Bedrock
    "tool_config.tool_choice": _tool_choice,
    "tool_config.function_calling_config": _calling_config,  # Gemini
    "generation_config": _generation_config,
    "reasoning_effort": _effort,
    "reasoning.effort": _effort,  # Responses
    "structured_outputs": _structured_outputs,  # vLLM
    "chat_template_kwargs": _template_kwargs,
    "extra_body.structured_outputs": _structured_outputs,  # as logged from OpenAI's client
    "extra_body.chat_template_kwargs": _template_kwargs,
}
