"""The bodies of /tokenize and /detokenize, which are vLLM's."""

from typing import Annotated

from pydantic import Field

from ssd_tune.serve.bodies.chat import ChatBody
from ssd_tune.serve.bodies.parsing import RequestObject
from ssd_tune.serve.writing import Json


class TokenizeTextBody(RequestObject):
    ignored = frozenset({"request_id"})

    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(ChatBody):
    """A whole chat request, so that a client can count the tokens of exactly what it will send."""

    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    return_token_strs: bool = False

    @property
    def template_kwargs(self) -> Json:
        return {"add_generation_prompt": self.add_generation_prompt} | super().template_kwargs


class DetokenizeBody(RequestObject):
    ignored = frozenset({"request_id"})

    model: str | None = None
    tokens: Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(fail_fast=True)]
