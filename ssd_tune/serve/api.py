"""The endpoints under /v1."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ssd_runtime.async_engine import AsyncEngine
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.sampling_params import SamplingParams
from ssd_tune.serve.answer import Answer
from ssd_tune.serve.bodies import Body, ChatBody, CompletionBody
from ssd_tune.serve.errors import ApiError
from ssd_tune.serve.intake import Intake
from ssd_tune.serve.limits import Limits
from ssd_tune.serve.metrics import ServerMetrics
from ssd_tune.serve.prompts import PromptEncoder
from ssd_tune.serve.replies import ChatReply, CompletionReply, Json, Reply, ServedModel
from ssd_tune.serve.response import AnswerResponse
from ssd_tune.serve.slow_readers import SlowReaders
from ssd_tune.serve.writing import SliceWriter

SamplingDefaults = Callable[[], Mapping[str, float]]
"""Returns the values of sampling fields that a request leaves out. Called only once the engine has loaded."""
_TEMPLATE_CHARACTERS = 2**22  # what a chat template may add to a body's text


@dataclass(frozen=True)
class _Job:
    """A checked request, with a prompt and parameters for each of its completions."""

    body: Body
    reply: Reply
    prompts: list[list[int]]
    params: list[SamplingParams]


class Api:
    def __init__(
        self,
        engine: AsyncEngine,
        served_name: str | None,
        limits: Limits,
        metrics: ServerMetrics,
        slow_readers: SlowReaders,
        sampling_defaults: SamplingDefaults,
    ) -> None:
        self._engine, self._served_name, self._limits, self._metrics = engine, served_name, limits, metrics
        self._slow_readers, self._sampling_defaults = slow_readers, sampling_defaults
        self._intake, self._writer = Intake(limits), SliceWriter()
        self._created = int(time.time())

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._card(None)]})

    async def model(self, name: str) -> Response:
        return JSONResponse(self._card(name))

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, self._completion_job)

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, self._chat_job)

    async def _answer(self, request: Request, prepare: Callable[[bytearray], _Job]) -> Response:
        async with self._intake.receive(request) as upload:
            await upload.wait_if_large(len(upload.data))
            job = await asyncio.to_thread(prepare, upload.data)
            await upload.wait_if_large(sum(map(len, job.prompts)))  # n multiplies the tokens to check
            queued = time.perf_counter()
            generation = await self._engine.submit(job.prompts, job.params)
        answer = Answer(generation, job.body, self._metrics, queued)
        return AnswerResponse(answer, job.body, job.reply, self._slow_readers, self._writer)

    def _completion_job(self, data: bytearray) -> _Job:
        body = CompletionBody.parse(data)
        model = self._model(body.model)
        self._check_count(body, len(body.prompts))
        prompts = list(map(self._encoder.completion, body.prompts))
        echoes = [self._prompt_text(prompt) if body.echo else "" for prompt in body.prompts]
        body = body.without_prompt()
        return self._job(body, prompts, CompletionReply(model, body, sum(map(len, prompts)), echoes))

    def _chat_job(self, data: bytearray) -> _Job:
        body = ChatBody.parse(data)
        model = self._model(body.model)
        self._check_count(body, 1)
        max_characters = self._limits.max_body_bytes + _TEMPLATE_CHARACTERS
        prompt = self._encoder.chat(body.conversation, body.template_kwargs, max_characters)
        body = body.without_prompt()
        return self._job(body, [prompt], ChatReply(model, body, len(prompt)))

    def _job(self, body: Body, prompts: Sequence[list[int]], reply: Reply) -> _Job:
        _, cap = body.cap
        if cap == 0:  # the engine's least is one token, which the response leaves out
            cap = 1
        params: list[SamplingParams] = []
        most_tokens = 0
        for prompt in prompts:
            room = self._encoder.room(prompt, body.min_tokens)
            # Without a cap, the engine stops at the end of the context or of a smaller KV pool.
            max_tokens = cap if cap is not None and cap < room else None
            params += body.sampling(max_tokens, self._sampling_defaults())
            most_tokens += body.n * (max_tokens or room)
        if len(params) > 1:  # the context bounds a single completion
            self._check_logprobs(body, most_tokens)
        return _Job(body, reply, [prompt for prompt in prompts for _ in range(body.n)], params)

    @property
    def _encoder(self) -> PromptEncoder:
        return PromptEncoder(self._tokenizer, self._engine.engine.max_context)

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
        if body.n * prompts > self._limits.max_n:
            message = f"n times the number of prompts is over the limit of {self._limits.max_n} (max_n=)."
            raise ApiError(400, f"{message} Send several requests.", "n" if body.n > 1 else "prompt")

    def _check_logprobs(self, body: Body, most_tokens: int) -> None:
        if body.alternatives is None:
            return
        count, limit = most_tokens * (1 + body.alternatives), self._limits.max_total_logprobs
        if count > limit:
            message = f"The answer could hold {count} logprobs; the limit is {limit} (max_total_logprobs=)."
            remedy = f"Ask for fewer completions or alternatives, or set a lower {body.cap[0]}."
            raise ApiError(400, f"{message} {remedy}", "logprobs")
