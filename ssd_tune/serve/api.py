"""The endpoints under /v1."""

import asyncio
import time
from collections.abc import Sequence
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from ssd_runtime.async_engine import AsyncEngine
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_tune.serve.bodies import Body, ChatBody, CompletionBody
from ssd_tune.serve.errors import ApiError
from ssd_tune.serve.limits import Limits
from ssd_tune.serve.metrics import ServerMetrics
from ssd_tune.serve.replies import ChatReply, CompletionReply, Json, Reply, ServedModel
from ssd_tune.serve.response import GenerationResponse

_Body = TypeVar("_Body", bound=Body)
_SAMPLE_CHARACTERS = 16  # for each token of the context: several times what a token of prose holds


class Api:
    def __init__(
        self, engine: AsyncEngine, served_name: str | None, limits: Limits, metrics: ServerMetrics
    ) -> None:
        self._engine, self._served_name, self._limits, self._metrics = engine, served_name, limits, metrics
        self._created = int(time.time())

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._card(None)]})

    async def model(self, name: str) -> Response:
        return JSONResponse(self._card(name))

    async def completions(self, request: Request) -> Response:
        body = await self._read(request, CompletionBody)
        model, tokenizer = self._model(body.model), self._tokenizer
        self._check_count(body, len(body.prompts))
        prompts = []
        for prompt in body.prompts:
            if isinstance(prompt, str):
                await self._check_start("prompt", prompt)
                prompt = await asyncio.to_thread(tokenizer.encode, prompt)
            self._check_length(body, "prompt", prompt)
            prompts.append(prompt)
        echoes = [self._prompt_text(prompt) if body.echo else "" for prompt in body.prompts]
        return await self._answer(body, prompts, CompletionReply(model, body, sum(map(len, prompts)), echoes))

    async def chat(self, request: Request) -> Response:
        body = await self._read(request, ChatBody)
        model = self._model(body.model)
        self._check_count(body, 1)
        conversation = body.conversation
        # A template may drop what the assistant thought in earlier turns.
        kept = [message["content"] for message in conversation if message["role"] != "assistant"]
        await self._check_start("messages", "\n".join(kept))
        (prompt,) = await self._engine.chat_prompts(conversation, body.chat_template_kwargs)
        self._check_length(body, "messages", prompt)
        return await self._answer(body, [prompt], ChatReply(model, body, len(prompt)))

    async def _answer(self, body: Body, prompts: Sequence[list[int]], reply: Reply) -> Response:
        each_choice = [prompt for prompt in prompts for _ in range(body.n)]
        generation = await self._engine.submit(each_choice, body.sampling() * len(prompts))
        return GenerationResponse(generation, body, reply, self._metrics)

    async def _read(self, request: Request, kind: type[_Body]) -> _Body:
        limit = self._limits.max_body_bytes
        too_large = ApiError(413, f"The body is over the limit of {limit} bytes.", code="body_too_large")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        data = bytearray()
        try:
            async for chunk in request.stream():
                data += chunk
                if len(data) > limit:
                    raise too_large
        except ClientDisconnect:
            raise ApiError(400, "The body was cut off.") from None
        return await asyncio.to_thread(kind.parse, bytes(data))

    @property
    def _tokenizer(self) -> Tokenizer:
        if not self._engine.loaded:
            raise ApiError(503, "The model is still loading. Wait for /ready.", code="loading")
        if (tokenizer := self._engine.engine.tokenizer) is None:
            raise ApiError(503, "The model has random weights, and cannot be served.")
        return tokenizer

    def _model(self, asked: str | None) -> ServedModel:
        tokenizer, engine = self._tokenizer, self._engine.engine
        name = self._served_name or engine.spec.target.name
        if asked not in (None, name):
            message = f"This server has the model {name!r}, not {asked!r}."
            raise ApiError(404, message, "model", "model_not_found")
        return ServedModel(name, engine.digest, tokenizer)

    def _card(self, asked: str | None) -> Json:
        return {
            "id": self._model(asked).name,
            "object": "model",
            "created": self._created,
            "owned_by": "ssd-tune",
            "max_model_len": self._engine.engine.max_context,
        }

    def _prompt_text(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        # An id that is no token cannot be decoded; the engine refuses it by name a moment later.
        return self._tokenizer.decode([token for token in prompt if 0 <= token < 2**31])

    def _check_count(self, body: Body, prompts: int) -> None:
        if (count := body.n * prompts) > self._limits.max_n:
            message = f"n times the number of prompts is {count}; the limit is {self._limits.max_n}."
            raise ApiError(400, f"{message} Send several requests.", "n" if body.n > 1 else "prompt")

    async def _check_start(self, param: str, text: str) -> None:
        """Refuses a text whose start alone is far too long, since a large body takes seconds to tokenise."""
        context = self._engine.engine.max_context
        size = _SAMPLE_CHARACTERS * context
        while size < len(text):
            if len(await asyncio.to_thread(self._tokenizer.encode, text[:size])) > 2 * context:
                message = f"The context holds {context} tokens, and the prompt has over {2 * context}."
                raise ApiError(400, f"{message} Shorten {param}.", param, "context_length_exceeded")
            size *= 4

    def _check_length(self, body: Body, param: str, prompt: Sequence[int]) -> None:
        context = self._engine.engine.max_context
        cap_name, cap = body.cap
        room = context - len(prompt)
        if room < (cap or 1):
            message = f"The context holds {context} tokens, and the prompt has {len(prompt)}. Shorten {param}"
            if room > 0:
                message += f", or lower {cap_name} from {cap} to {room}"
            raise ApiError(400, f"{message}.", cap_name if room > 0 else param, "context_length_exceeded")
