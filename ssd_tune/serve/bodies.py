"""The bodies of the two endpoints, and the sampling that they ask for."""

import hashlib
from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ssd_runtime.sampling_params import MAX_LOGPROBS, SamplingParams
from ssd_tune.serve.errors import ApiError
from ssd_tune.serve.parsing import NoOpValues, RequestObject, unsupported

MAX_STOPS = 32
MAX_STOP_CHARACTERS = 1024
_Ids = Annotated[list[int], Field(fail_fast=True)]
_Texts = Annotated[list[str], Field(fail_fast=True)]
_IdLists = Annotated[list[_Ids], Field(fail_fast=True)]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
_Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_Count = Annotated[int, Field(ge=1)]
_NO_SEED = -1  # as in vLLM
_NOT_TEMPLATE_VARIABLES = {"chat_template", "tokenize"}  # transformers would read these as arguments


class StreamOptions(RequestObject):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(RequestObject):
    """The fields that both endpoints take. Those from `top_k` on are vLLM's additions."""

    ignored = frozenset({"user", "request_id"})
    no_op_values: ClassVar[NoOpValues] = {
        "bad_words": ([],),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "logit_bias": ({},),
        "priority": (0,),
        "response_format": ({"type": "text"},),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
        "skip_special_tokens": (True,),
        "spaces_between_special_tokens": (True,),
        "use_beam_search": (False,),
    }
    forms: ClassVar[Mapping[str, str]] = {
        "prompt": "a string, a list of strings, a list of token ids, or a list of such lists",
        "stop": f"a string of 1 to {MAX_STOP_CHARACTERS} characters, or a list of up to {MAX_STOPS} of them",
    }

    model: str | None = None
    n: _Count = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS, fail_fast=True)] | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: Annotated[_Ids, Field(max_length=MAX_STOPS)] | None = None

    @property
    def cap(self) -> tuple[str, int | None]:
        """The field that limits the output's length, and its value."""
        return "max_tokens", self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """Logprobs to report beside each token's own; None for no logprobs at all."""
        raise NotImplementedError

    def without_prompt(self) -> Self:
        """Returns a copy without the fields that may be large, to keep while the request is answered."""
        return self.model_copy(update=dict.fromkeys(("prompt", "messages", "chat_template_kwargs")))

    def sampling(self, max_tokens: int | None, defaults: Mapping[str, float]) -> list[SamplingParams]:
        """Returns the parameters of the `n` completions. `defaults` are for fields that the body lacks."""
        shared = {each.name: getattr(self, each.name) for each in fields(SamplingParams)}
        shared |= {name: value for name, value in defaults.items() if name not in self.model_fields_set}
        shared |= {"max_tokens": max_tokens, "logprobs": self.alternatives}
        if self.top_p == 0:  # OpenAI allows it, and it leaves the likeliest token alone
            shared |= {"top_p": 1.0, "top_k": 1}
        shared.pop("seed")
        return [SamplingParams(**shared, seed=self._seed(choice)) for choice in range(self.n)]

    def _seed(self, choice: int) -> int | None:
        """Returns a completion's seed: the request's for the first, and a hash of it for the others.

        seed + choice would repeat other requests' seeds.
        """
        if self.seed in (None, _NO_SEED):
            return None
        if choice == 0:
            return self.seed
        return int.from_bytes(hashlib.sha256(f"{self.seed}/{choice}".encode()).digest()[:7])


class CompletionBody(Body):
    no_op_values: ClassVar[NoOpValues] = {**Body.no_op_values, "add_special_tokens": (True,), "suffix": ("",)}

    prompt: str | _Ids | _Texts | _IdLists
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: _Alternatives | None = None
    echo: bool = False
    best_of: int | None = None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of", "Ask for n completions with logprobs, and choose among them.")
        if self.echo and self.logprobs is not None:
            raise unsupported("echo", "It keeps no logprobs for the prompt: leave out echo or logprobs.")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        is_one_prompt = isinstance(given, str) or not given or isinstance(given[0], int)
        return [given] if is_one_prompt else list(given)


class ChatMessage(RequestObject):
    no_op_values: ClassVar[NoOpValues] = {
        "annotations": ([],),
        "tool_calls": ([],),
        **dict.fromkeys(("audio", "function_call", "tool_call_id"), ()),
    }

    role: Literal["system", "developer", "user", "assistant"]
    content: Any = None
    refusal: str | None = None
    name: str | None = None

    def for_template(self, param: str) -> dict[str, str]:
        """Returns the message as a chat template takes it: one string, and `developer` as `system`."""
        content = self.refusal if self.content is None else self.content
        if isinstance(content, list):
            content = "\n".join(_part_text(part, f"{param}.content[{i}]") for i, part in enumerate(content))
        if not isinstance(content, str):
            raise ApiError(400, f"{param}.content must be a string or a list of parts.", f"{param}.content")
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


def _part_text(part: object, param: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind not in ("text", "refusal"):
            raise unsupported(param, f"The model reads text only, not {kind}.")
    raise ApiError(400, f'{param} must look like {{"type": "text", "text": "..."}}.', param)


class ChatBody(Body):
    ignored = Body.ignored | {
        "metadata",
        "parallel_tool_calls",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
    }
    no_op_values: ClassVar[NoOpValues] = {
        **Body.no_op_values,
        "add_generation_prompt": (True,),
        "add_special_tokens": (False,),
        "continue_final_message": (False,),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "verbosity": ("medium",),
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    reasoning_effort: Literal["none"] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs set to true.", "top_logprobs")
        for name in _NOT_TEMPLATE_VARIABLES.intersection(self.chat_template_kwargs):
            raise unsupported(f"chat_template_kwargs.{name}")
        if self.chat_template_kwargs.get("continue_final_message"):
            remedy = "Send the text to /v1/completions."
            raise unsupported("chat_template_kwargs.continue_final_message", remedy)
        return self

    @property
    def cap(self) -> tuple[str, int | None]:
        if self.max_completion_tokens:
            return "max_completion_tokens", self.max_completion_tokens
        return super().cap

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def conversation(self) -> list[dict[str, str]]:
        return [message.for_template(f"messages[{i}]") for i, message in enumerate(self.messages)]

    @property
    def template_kwargs(self) -> dict[str, Any]:
        thinking = {"enable_thinking": False} if self.reasoning_effort == "none" else {}
        return thinking | self.chat_template_kwargs
