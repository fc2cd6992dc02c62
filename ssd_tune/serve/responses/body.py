"""The body of /v1/responses, and the body of the chat that it asks for."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar

from pydantic import Field

from ssd_runtime.errors import InputError
from ssd_tune.serve.bodies.chat import ChatBody
from ssd_tune.serve.bodies.parsing import NoOpValues, RequestObject, unsupported
from ssd_tune.serve.errors import ApiError
from ssd_tune.serve.responses.items import NO_STATE, chat_messages
from ssd_tune.serve.writing import Json

# These have the same names and meanings in a chat's body, which checks them.
_AS_IN_CHAT = frozenset(
    {"model", "stream", "temperature", "top_p", "parallel_tool_calls", "cache_salt"}
    | {"seed", "stop", "stop_token_ids", "top_k", "min_p", "min_tokens", "ignore_eos", "logit_bias"}
    | {"presence_penalty", "frequency_penalty", "repetition_penalty"}
    | {"chat_template_kwargs", "include_reasoning", "structured_outputs"}
)
NAMES = {
    "messages": "input",
    "max_completion_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "verbosity": "text.verbosity",
}
"""What a chat's other fields are called here."""
_LOGPROBS = "Use /v1/chat/completions for logprobs."


class Text(RequestObject):
    format: dict[str, Any] = Field(default_factory=lambda: {"type": "text"})
    verbosity: str | None = None


class Reasoning(RequestObject):
    ignored = frozenset({"summary", "generate_summary"})  # the reasoning itself is sent
    no_op_values: ClassVar[NoOpValues] = {"context": ("auto",), "mode": ("standard",)}

    effort: str | None = None


class ResponsesBody(RequestObject):
    ignored = (ChatBody.ignored - {"metadata"}) | _AS_IN_CHAT | {"stream_options", "max_tool_calls"}
    no_op_values: ClassVar[NoOpValues] = {
        "background": (False,),
        "context_management": ([],),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }
    remedies: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("previous_response_id", "conversation"), NO_STATE),
        **{theirs: f"Use {ours}." for theirs, ours in NAMES.items()},
        "background": "It stores no responses. Wait for the answer, or stream it.",
        "max_tokens": "Use max_output_tokens.",
        "prompt": "It stores no prompts. Use instructions and input.",
        "top_logprobs": _LOGPROBS,
        "truncation": "Leave it out, and shorten an input that does not fit.",
    }
    forms: ClassVar[Mapping[str, str]] = {"input": "a string, or a list of one or more items"}

    input: str | Annotated[list[Any], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Any = "auto"
    text: Text = Field(default_factory=Text)
    reasoning: Reasoning = Reasoning()
    include: Annotated[list[str], Field(fail_fast=True)] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)

    def chat_body(self, document: Json) -> ChatBody:
        """Returns the chat that this body asks for. `document` is what the body was parsed from."""
        if "message.output_text.logprobs" in self.include:  # the other entries name what no reply here has
            raise unsupported("include", _LOGPROBS)
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        chat = {name: value for name, value in document.items() if name in _AS_IN_CHAT} | {
            "messages": chat_messages(self.instructions, items),
            "max_completion_tokens": self.max_output_tokens,
            "tools": [_chat_function(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)],
            "tool_choice": _chat_choice(self.tool_choice),
            "response_format": _chat_format(self.text.format),
            "verbosity": self.text.verbosity,
            "reasoning_effort": self.reasoning.effort,
        }
        return ChatBody.parse(chat)

    def settings(self) -> Json:
        """Returns the fields that a response repeats."""
        repeated = ("instructions", "max_output_tokens", "tools", "tool_choice", "metadata")
        settings = {name: getattr(self, name) for name in repeated} | {
            "text": {"format": self.text.format},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
        }
        for name, value in settings.items():
            try:
                json.dumps(value, allow_nan=False)
            except ValueError:  # 1e999 is read as infinity
                raise ApiError(400, f"{name} holds a number that is too large.", name) from None
        return settings


@contextmanager
def with_own_names() -> Iterator[None]:
    """Makes an error about a chat's field name the field that the client sent."""
    try:
        yield
    except (ApiError, InputError) as cause:
        error = ApiError.of(cause)
        if error.param not in NAMES:
            raise
        message = re.sub(rf"(?<!these )\b{error.param}\b", NAMES[error.param], str(error))
        raise ApiError(error.status, message, NAMES[error.param], error.code) from None


def _chat_function(tool: object, param: str) -> Json:
    match tool:
        case {"type": "function", "name": str(), **rest} if isinstance(tool, dict):
            if rest.get("defer_loading"):
                raise unsupported(f"{param}.defer_loading")
            kept = ("name", "description", "parameters", "strict")
            return {"type": "function", "function": {key: tool[key] for key in kept if key in tool}}
        case {"type": str(kind)} if kind != "function":
            raise unsupported(param, f"It has function tools only, not {kind}.")
    raise ApiError(400, f'{param} must be {{"type": "function", "name": ...}}.', param)


def _chat_choice(choice: object) -> object:
    match choice:
        case "none" | "auto" | "required":
            return choice
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [*tools]}:
            allowed = [_chat_function(tool, f"tool_choice.tools[{i}]") for i, tool in enumerate(tools)]
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
        case {"type": str(kind)} if kind != "allowed_tools":
            return _chat_function(choice, "tool_choice")
    shapes = '{"type": "function", "name": ...} or {"type": "allowed_tools", "mode": ..., "tools": [...]}'
    raise ApiError(400, f'tool_choice must be "none", "auto", "required", {shapes}.', "tool_choice")


def _chat_format(given: Json) -> Json:
    match given:
        case {"type": "text" | "json_object"}:
            return given
        case {"type": "json_schema", "schema": dict()}:
            return {"type": "json_schema", "json_schema": given}
    shapes = '{"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "schema": {...}}'
    raise ApiError(400, f"text.format must be {shapes}.", "text.format")
