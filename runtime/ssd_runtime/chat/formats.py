"""How each family of models writes tool calls."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are JSON objects with a name and arguments. The texts around them differ between families."""

    name: str
    region: Mapping[str, Any]
    """How to read them: the `tool_calls` field of one of transformers' response templates."""
    marker: str = ""
    """What tells calls from text. Without one, a call is the whole reply."""
    start: str = ""
    """What follows the marker."""
    between: str | None = None
    """None if a turn has at most one call."""
    end: str = ""
    arguments_key: str = "arguments"

    def write(self, calls: Iterable[Mapping[str, Any]]) -> str:
        """Returns the text of a message's `tool_calls`."""
        functions = [call["function"] for call in calls]
        objects = [{"name": each["name"], self.arguments_key: each["arguments"]} for each in functions]
        texts = [json.dumps(each, ensure_ascii=False) for each in objects]
        return self.marker + self.start + (self.between or "\n").join(texts) + self.end


# Matches nothing, and skips a JSON string: a closing marker inside one is part of an argument.
_SKIP_STRING = r'"(?:[^"\\\n]++|\\.)*+"?(*SKIP)(*FAIL)'

HERMES = CallFormat(  # also Qwen2.5, QwQ and Qwen3
    name="hermes",
    region={"open": "<tool_call>", "close_pattern": f"{_SKIP_STRING}|</tool_call>", "content": "json"},
    marker="<tool_call>",
    start="\n",
    between="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
)
GRANITE = CallFormat(
    name="granite",
    region={"open": ["<|tool_call|>", "<tool_call>"], "content": "json"},  # Granite 3.1 writes the second
    marker="<|tool_call|>",
    start="[",
    between=", ",
    end="]",
)
MISTRAL = replace(
    GRANITE, name="mistral", region={"open": "[TOOL_CALLS]", "content": "json"}, marker="[TOOL_CALLS]"
)
LLAMA3 = CallFormat(
    name="llama3",
    region={"open_pattern": r'\A(?=\{\s*"(?:name|type)")', "content": "json"},
    arguments_key="parameters",
)
FORMATS = (HERMES, GRANITE, MISTRAL, LLAMA3)

# For a template that has no place for tools. The calls are a list, which a small model ends sooner than a
# run of tags.
DESCRIBED = replace(HERMES, name="described", start="[", between=", ", end="]</tool_call>")
DESCRIPTION = """You have these functions:
{functions}

If one of them is needed to answer, reply only with the call, in this form:
<tool_call>[{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>
If none is needed, or its result is already given, answer in plain words."""
RESULT = "<tool_response>\n{content}\n</tool_response>"

THINK = ("<think>", "</think>")
