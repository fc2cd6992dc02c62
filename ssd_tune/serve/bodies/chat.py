"""The body of /v1/chat/completions."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ssd_runtime.chat import Chat
from ssd_runtime.chat.request import effort_variables
from ssd_tune.serve.bodies.messages import ChatMessage
from ssd_tune.serve.bodies.parsing import NoOpValues, unsupported
from ssd_tune.serve.bodies.sampling import Alternatives, Body, Cap
from ssd_tune.serve.errors import ApiError
from ssd_tune.serve.writing import Json

_NOT_TEMPLATE_VARIABLES = {"chat_template", "tokenize"}  # transformers would read these as arguments


class ChatBody(Body):
    ignored = Body.ignored | {
        *("metadata", "safety_identifier", "service_tier", "store"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("media_io_kwargs", "mm_processor_kwargs"),
    }
    no_op_values: ClassVar[NoOpValues] = {
        **Body.no_op_values,
        **dict.fromkeys(("add_special_tokens", "continue_final_message"), (False,)),
        **dict.fromkeys(("echo", "return_prompt_text"), (False,)),
        **dict.fromkeys(("documents", "functions"), ([],)),
        "add_generation_prompt": (True,),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }
    remedies: ClassVar[Mapping[str, str]] = {
        **Body.remedies,
        "continue_final_message": "Send the text to /v1/completions.",
        "documents": "Put them in chat_template_kwargs.",
        "function_call": "Use tool_choice.",
        "functions": "Use tools.",
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Cap | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Any = ()  # `Chat` checks this and the next
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs set to true.", "top_logprobs")
        for name in _NOT_TEMPLATE_VARIABLES.intersection(self.chat_template_kwargs):
            raise unsupported(f"chat_template_kwargs.{name}")
        if self.chat_template_kwargs.get(name := "continue_final_message"):
            raise unsupported(f"chat_template_kwargs.{name}", self.remedies[name])
        return self

    @property
    def cap(self) -> tuple[str, int | None]:
        if self.max_completion_tokens is not None:
            return "max_completion_tokens", self.max_completion_tokens
        return super().cap

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def prompt_alternatives(self, choice: int) -> int | None:
        return self.prompt_logprobs if choice == 0 else None  # a reply has them once

    def chat(self) -> Chat:
        return Chat(
            [message.for_template(f"messages[{i}]") for i, message in enumerate(self.messages)],
            self.tools,
            self.tool_choice,
            self.parallel_tool_calls,
            self.output_format(),
            self.template_kwargs,
        )

    @property
    def template_kwargs(self) -> Json:
        return effort_variables(self.reasoning_effort) | self.chat_template_kwargs
