"""Request bodies. A field is honoured, or is known to change no answer, or is refused by name."""

import hashlib
from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from ssd_runtime.sampling_params import MAX_LOGPROBS, SamplingParams
from ssd_tune.serve.errors import ApiError

MAX_STOPS = 32
MAX_STOP_CHARACTERS = 1024
_Ids = Annotated[list[int], Field(fail_fast=True)]
_Texts = Annotated[list[str], Field(fail_fast=True)]
_IdLists = Annotated[list[_Ids], Field(fail_fast=True)]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
_Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_Count = Annotated[int, Field(ge=1)]
_UNIONS = {
    "prompt": "a string, a list of strings, a list of token ids, or a list of such lists",
    "stop": f"a string of 1 to {MAX_STOP_CHARACTERS} characters, or a list of up to {MAX_STOPS} of them",
}
_NOT_TEMPLATE_VARIABLES = {"chat_template", "tokenize"}  # transformers would read these as arguments


def _unsupported(param: str, remedy: str = "Leave it out.") -> ApiError:
    return ApiError(400, f"This server cannot honour {param}. {remedy}", param, "unsupported_parameter")


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid")
    ignored: ClassVar[frozenset[str]] = frozenset()
    """OpenAI's fields that change no answer."""
    no_op_values: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """OpenAI's fields that we do not implement, each with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_or_refuse_unknown(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {}
        for name, value in given.items():
            if value is None or name in cls.ignored or value in cls.no_op_values.get(name, ()):
                continue
            if name in cls.no_op_values:
                raise _unsupported(name)
            if name not in cls.model_fields:
                close = get_close_matches(name[:64], cls.model_fields, 1, 0.8)
                raise _unsupported(name, f"Did you mean {close[0]}?" if close else "Leave it out.")
            kept[name] = value
        return kept


class StreamOptions(_Object):
    no_op_values = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(_Object):
    """The fields that both endpoints take. Those from `top_k` on are vLLM's additions."""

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

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            document = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
        if not isinstance(document, dict):
            raise ApiError(400, "The body must be a JSON object.")
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            name, *path = first["loc"]
            if name in _UNIONS:
                raise ApiError(400, f"{name} must be {_UNIONS[str(name)]}.", str(name)) from None
            param = str(name) + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
            raise ApiError(400, f"{param}: {first['msg']}.", param) from None

    @property
    def cap(self) -> tuple[str, int | None]:
        """The field that limits the output's length, and its value."""
        return "max_tokens", self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """Logprobs to report beside each token's own; None for no logprobs at all."""
        raise NotImplementedError

    def sampling(self) -> list[SamplingParams]:
        """Returns the parameters of each of the `n` completions. The first keeps the request's seed."""
        shared = {each.name: getattr(self, each.name) for each in fields(SamplingParams)}
        shared |= {"max_tokens": self.cap[1], "logprobs": self.alternatives}
        if self.top_p == 0:  # OpenAI allows it, and it leaves the likeliest token alone
            shared |= {"top_p": 1.0, "top_k": 1}
        shared.pop("seed")
        return [SamplingParams(**shared, seed=self._seed(choice)) for choice in range(self.n)]

    def _seed(self, choice: int) -> int | None:
        """Returns a completion's seed. It is a hash, as seed + choice would repeat other requests' seeds."""
        if self.seed is None or choice == 0:
            return self.seed
        return int.from_bytes(hashlib.sha256(f"{self.seed}/{choice}".encode()).digest()[:7])


class CompletionBody(Body):
    ignored = frozenset({"user"})
    no_op_values = {"logit_bias": ({},), "suffix": ("",)}

    prompt: str | _Ids | _Texts | _IdLists
    max_tokens: _Count = 16
    logprobs: _Alternatives | None = None
    echo: bool = False
    best_of: int | None = None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise _unsupported("best_of", "Ask for n completions with logprobs, and choose among them.")
        if self.echo and self.logprobs is not None:
            raise _unsupported("echo", "It keeps no logprobs for the prompt: leave out echo or logprobs.")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        is_one_prompt = isinstance(given, str) or not given or isinstance(given[0], int)
        return [given] if is_one_prompt else list(given)


class ChatMessage(_Object):
    no_op_values = {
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
            raise _unsupported(param, f"The model reads text only, not {kind}.")
    raise ApiError(400, f'{param} must look like {{"type": "text", "text": "..."}}.', param)


class ChatBody(Body):
    ignored = frozenset({"user", "metadata", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"})
    no_op_values = {
        "function_call": ("none", "auto"),
        "functions": ([],),
        "logit_bias": ({},),
        "modalities": (["text"],),
        "response_format": ({"type": "text"},),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs set to true.", "top_logprobs")
        for name in _NOT_TEMPLATE_VARIABLES.intersection(self.chat_template_kwargs):
            raise _unsupported(f"chat_template_kwargs.{name}")
        if self.chat_template_kwargs.get("continue_final_message"):
            remedy = "Send the text to /v1/completions."
            raise _unsupported("chat_template_kwargs.continue_final_message", remedy)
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
