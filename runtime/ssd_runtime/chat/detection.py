"""Finds out how a model writes calls and reasoning, from what its template makes of a short example."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ssd_runtime.chat.calls import CallReader
from ssd_runtime.chat.formats import FORMATS, THINK, CallFormat
from ssd_runtime.checkpoint.chat_template import ChatTemplate
from ssd_runtime.errors import InputError

_FUNCTION = {
    "name": "example_function",
    "description": "An example.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "A city."}},
        "required": ["city"],
    },
}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {
    "id": "call12345",
    "type": "function",
    "function": {"name": "example_function", "arguments": {"city": "example_city"}},
}
_QUESTION = {"role": "user", "content": "Which?"}
_HISTORY: list[Mapping[str, Any]] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "call12345", "name": "example_function", "content": "example_result"},
]
_LONG_IDS = json.loads(json.dumps(_HISTORY).replace("call12345", "call_0123456789"))


@dataclass(frozen=True)
class TemplateSupport:
    keeps_system: bool = False
    lists_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    needs_short_ids: bool = False
    calls: CallFormat | None = None
    """The format of ours in which the model writes calls, if any is."""
    reader: CallReader | None = None
    """None if the template lists no tools, or the model's calls cannot be read."""
    reasoning: tuple[str, str] = THINK
    opens_reasoning: bool = False
    """Whether the model may open its reasoning itself."""
    problem: str | None = None


def detect(template: ChatTemplate) -> TemplateSupport:
    own, problem = None, None
    fields: Mapping[str, Any] = {}
    if template.response_template is not None:
        try:
            fields = dict(template.response_template["fields"])
            own = CallReader(fields["tool_calls"]) if "tool_calls" in fields else None
        except Exception as error:  # the checkpoint's data, of any shape
            problem = f"its response_template cannot be used ({error})"
    prompt = _rendered(template, [_QUESTION], _TOOLS)
    histories = [_rendered(template, _HISTORY, tools) for tools in (_TOOLS, None)]
    lists_tools = "example_function" in prompt
    calls = next((each for each in FORMATS if lists_tools and _uses(each, own, prompt, histories[0])), None)
    reader = (own or (CallReader(calls.region) if calls else None)) if lists_tools else None
    if lists_tools and reader is None:
        problem = problem or "its template writes tool calls in an unknown format"
    markers = _reasoning_markers(fields)
    system = _rendered(template, [{"role": "system", "content": "example_rule"}, _QUESTION], None)
    return TemplateSupport(
        keeps_system="example_rule" in system,
        lists_tools=lists_tools,
        writes_calls=all("example_city" in text for text in histories[: 1 if calls is None else 2]),
        writes_results=all("example_result" in text for text in histories),
        needs_short_ids=bool(histories[0]) and not _rendered(template, _LONG_IDS, _TOOLS),
        calls=calls,
        reader=reader,
        reasoning=markers or THINK,
        opens_reasoning=markers is not None or THINK[1] in template.text,
        problem=problem,
    )


def _uses(candidate: CallFormat, own: CallReader | None, prompt: str, history: str) -> bool:
    """Tells whether the model uses this format: by its own reader, its past calls, or else its prompt."""
    text = candidate.write([_CALL])
    if own is not None:
        return any(isinstance(piece, list) for piece in own.split(text, {"example_function": _FUNCTION}))
    if "example_city" in history:
        # Mistral's template adds the call's id, which a reply does not need.
        written = history.replace(f', "id": "{_CALL["id"]}"', "")
        return "".join(text.split()) in "".join(written.split())
    return bool(candidate.marker) and candidate.marker in prompt


def _reasoning_markers(fields: Mapping[str, Any]) -> tuple[str, str] | None:
    for name in ("reasoning_content", "thinking", "reasoning"):
        match fields.get(name):
            case {"open": str(opening), "close": str(closing)} if opening.strip() and closing.strip():
                return opening.strip(), closing.strip()
    return None


def _rendered(template: ChatTemplate, messages: Sequence[Mapping[str, Any]], tools: object) -> str:
    try:
        return template.render(messages, {"tools": tools}, max_characters=1 << 20)
    except InputError:
        return ""
