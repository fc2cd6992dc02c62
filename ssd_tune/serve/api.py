"""The endpoints. Each reads its body on the event loop, and does the rest of its preparation on a thread."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ssd_runtime.async_engine import AsyncEngine
from ssd_runtime.chat import ChatFormat
from ssd_runtime.errors import InputError
from ssd_tune.serve import tokens
from ssd_tune.serve.access_log import Record
from ssd_tune.serve.answer import Answer
from ssd_tune.serve.bodies.parsing import read_document
from ssd_tune.serve.errors import ApiError, naming_field
from ssd_tune.serve.intake import Intake, Upload
from ssd_tune.serve.jobs import JobMaker, SamplingDefaults
from ssd_tune.serve.limits import Limits
from ssd_tune.serve.metrics import ServerMetrics
from ssd_tune.serve.replies.chat import ChatReply
from ssd_tune.serve.replies.completion import CompletionReply
from ssd_tune.serve.replies.reply import Reply
from ssd_tune.serve.response import AnswerResponse, DocumentResponse
from ssd_tune.serve.responses.reply import ResponsesReply
from ssd_tune.serve.served_model import ServedModel
from ssd_tune.serve.slow_readers import SlowReaders
from ssd_tune.serve.writing import Json, SliceWriter

T = TypeVar("T")
_TEMPLATE_CHARACTERS = 2**22  # what a chat template may add to a body's text
_BYTES_PER_TOKEN = 40  # in a list of Python's integers


class Api:
    def __init__(
        self,
        engine: AsyncEngine,
        served_name: str | None,
        limits: Limits,
        metrics: ServerMetrics,
        slow_readers: SlowReaders,
        sampling_defaults: SamplingDefaults,
        separate_reasoning: bool,
    ) -> None:
        self._engine, self._served_name, self._limits, self._metrics = engine, served_name, limits, metrics
        self._slow_readers, self._sampling_defaults = slow_readers, sampling_defaults
        self._intake, self._writer = Intake(limits), SliceWriter()
        self._separate_reasoning = separate_reasoning
        self._created = int(time.time())
        self._job_maker: JobMaker | None = None

    def load(self) -> None:
        """Does the slow work that would otherwise fall on a first request. The engine must have loaded."""
        engine = self._engine.engine
        if engine.tokenizer is None:
            raise InputError(f"{engine.spec.target.name} has no tokenizer. Serve a model that has one.")
        engine.prepare_grammars()
        model = ServedModel(
            name=self._served_name or engine.spec.target.name,
            fingerprint=engine.digest,
            context=engine.max_context,
            tokenizer=engine.tokenizer,
            chat_format=ChatFormat(engine.tokenizer),
            max_rendered_characters=self._limits.max_body_bytes + _TEMPLATE_CHARACTERS,
        )
        self._job_maker = JobMaker(
            model,
            self._limits,
            self._sampling_defaults(),
            engine.options.prefix_cache,
            self._separate_reasoning,
        )

    @property
    def loaded(self) -> bool:
        return self._job_maker is not None

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._card()]})

    async def model(self, name: str) -> Response:
        self._jobs.model.check_name(name)
        return JSONResponse(self._card())

    async def completions(self, request: Request) -> Response:
        return await self.generate(request, CompletionReply.prepare)

    async def chat(self, request: Request) -> Response:
        return await self.generate(request, ChatReply.prepare)

    async def responses(self, request: Request) -> Response:
        return await self.generate(request, ResponsesReply.prepare)

    async def generate(self, request: Request, prepare: Callable[[JobMaker, Json], Reply]) -> Response:
        """Serves an endpoint that decodes. `prepare` checks the body, and returns the writer of its reply."""
        async with self._intake.receive(request) as upload:
            reply = await self._prepare(request, upload, lambda document: prepare(self._jobs, document))
            job, record = reply.job, Record.of(request.scope)
            record.prompt_tokens = job.prompt_tokens
            async with self._intake.compiling(upload, job.params[0].structured_outputs):
                await upload.wait_if_large(job.tokens_to_check)
                queued = time.perf_counter()
                with naming_field(job.grammar_field):
                    generation = await self._engine.submit(job.prompts, job.params)
        answer = Answer(generation, job, self._metrics, record, queued)
        return AnswerResponse(answer, reply, self._slow_readers, self._writer)

    async def tokenize(self, request: Request) -> Response:
        async with self._intake.receive(request) as upload:
            asked = await self._prepare(request, upload, partial(tokens.Tokenization.of, self._jobs.model))
            await upload.wait_if_large(len(asked.text))  # a template can make a small body large
            answer = await asyncio.to_thread(asked.answer)
        Record.of(request.scope).prompt_tokens = answer["count"]
        return DocumentResponse(answer, answer["count"] * _BYTES_PER_TOKEN, self._slow_readers, self._writer)

    async def detokenize(self, request: Request) -> Response:
        async with self._intake.receive(request) as upload:
            answer = await self._prepare(request, upload, partial(tokens.detokenize, self._jobs.model))
        return DocumentResponse(answer, len(answer["prompt"]), self._slow_readers, self._writer)

    async def tokenizer_info(self) -> Response:
        return JSONResponse(tokens.tokenizer_info(self._jobs.model))

    async def _prepare(self, request: Request, upload: Upload, prepare: Callable[[Json], T]) -> T:
        def parse_and_prepare() -> T:
            document = read_document(upload.data)
            Record.of(request.scope).offer_id(document.get("request_id"))
            return prepare(document)

        await upload.wait_if_large(len(upload.data))
        return await asyncio.to_thread(parse_and_prepare)

    @property
    def _jobs(self) -> JobMaker:
        if self._job_maker is None:
            raise ApiError(503, "The model is still loading. Wait for /ready.", code="loading")
        return self._job_maker

    def _card(self) -> Json:
        model, quantize = self._jobs.model, self._engine.engine.spec.target.quantize
        return {
            "id": model.name,
            "object": "model",
            "created": self._created,
            "owned_by": "ssd-tune",
            "max_model_len": model.context,
            **({"quantize": quantize} if quantize else {}),
        }
