"""Turns a checked body into the engine's prompts and parameters. This takes time, so it runs on a thread."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ssd_runtime.outputs import Output
from ssd_runtime.sampling_params import SamplingParams
from ssd_runtime.structured_outputs import StructuredOutputsParams
from ssd_tune.serve.bodies.chat import ChatBody
from ssd_tune.serve.bodies.completion import CompletionBody
from ssd_tune.serve.bodies.parsing import unsupported
from ssd_tune.serve.bodies.sampling import Body
from ssd_tune.serve.chat_parts import ChatParts
from ssd_tune.serve.errors import ApiError, naming_field
from ssd_tune.serve.limits import Limits
from ssd_tune.serve.served_model import ServedModel

SamplingDefaults = Callable[[], Mapping[str, float]]
"""Returns the values of sampling fields that a request leaves out. Called only once the engine has loaded."""


@dataclass(frozen=True)
class Job:
    """A request with a prompt and parameters for each of its completions. Each prompt has `n` in a row."""

    model: ServedModel
    body: Body
    """Without its large fields."""
    prompts: list[list[int]]
    params: list[SamplingParams]
    grammar_field: str
    """The field to blame if the grammar does not compile."""

    @property
    def prompt_tokens(self) -> int:
        """A prompt counts once, whatever `n` is."""
        return sum(map(len, self.prompts[:: self.body.n]))

    @property
    def tokens_to_check(self) -> int:
        return sum(map(len, self.prompts)) + sum(len(each.prediction or ()) for each in self.params)

    def cached_tokens(self, index: int, output: Output) -> int:
        return output.stats.cached_tokens if index % self.body.n == 0 else 0


@dataclass(frozen=True)
class JobMaker:
    model: ServedModel
    limits: Limits
    sampling_defaults: Mapping[str, float]
    prefix_cache: bool
    separate_reasoning: bool

    def completion(self, body: CompletionBody) -> Job:
        self._check(body, len(body.prompts))
        prompts = [self.model.encoder.completion(each, body.add_special_tokens) for each in body.prompts]
        return self._job(body, prompts, body.output_format(), body.grammar_field)

    def chat(self, body: ChatBody) -> tuple[Job, ChatParts]:
        """Returns the job, and what turns its deltas into reasoning, content and tool calls."""
        self._check(body, 1)
        chat = body.chat()
        with naming_field(body.grammar_field):
            prompt = self.model.chat_prompt(chat)
        field = body.grammar_field if chat.structured_outputs and not chat.must_call else "tools"
        job = self._job(body, [self.model.encoder.chat(prompt.text)], prompt.structured_outputs, field)
        verbatim = not (self.separate_reasoning or chat.functions or chat.structured_outputs)
        return job, ChatParts([prompt.parser() for _ in range(body.n)], body.include_reasoning, verbatim)

    def _job(
        self,
        body: Body,
        prompts: Sequence[list[int]],
        form: StructuredOutputsParams | None,
        grammar_field: str,
    ) -> Job:
        _, cap = body.cap
        if cap == 0:  # the engine's least is one token, which the response leaves out
            cap = 1
        encoder = self.model.encoder
        prepared = {"structured_outputs": form, "prediction": encoder.prediction(body.predicted_text) or None}
        params: list[SamplingParams] = []
        for prompt in prompts:
            room = encoder.room(prompt, body.min_tokens)
            # Without a cap, the engine stops at the end of the context or of a smaller KV pool.
            max_tokens = cap if cap is not None and cap < room else None
            params += body.sampling(self.sampling_defaults, max_tokens=max_tokens, **prepared)
        repeated = [prompt for prompt in prompts for _ in range(body.n)]
        job = Job(self.model, body.without_large_fields(), repeated, params, grammar_field)
        self._check_logprobs(job)
        return job

    def _check(self, body: Body, prompts: int) -> None:
        self.model.check_name(body.model)
        if body.n * prompts > self.limits.max_n:
            message = f"n times the number of prompts is over the limit of {self.limits.max_n} (max_n=)."
            raise ApiError(400, f"{message} Send several requests.", "n" if body.n > 1 else "prompt")
        if body.cache_salt and self.prefix_cache:  # it changes no answer, but its sender relies on privacy
            raise unsupported("cache_salt", "Leave it out, or start the server with prefix_cache=false.")

    def _check_logprobs(self, job: Job) -> None:
        count = 0
        for prompt, params in zip(job.prompts, job.params, strict=True):
            if params.prompt_logprobs is not None:
                count += len(prompt) * (1 + params.prompt_logprobs)
            if params.logprobs is not None and len(job.params) > 1:  # the context bounds a single completion
                count += (params.max_tokens or self.model.context - len(prompt)) * (1 + params.logprobs)
        if count > (limit := self.limits.max_total_logprobs):
            message = f"The answer could hold {count} logprobs; the limit is {limit} (max_total_logprobs=)."
            remedy = f"Ask for fewer completions or alternatives, or set a lower {job.body.cap[0]}."
            param = "logprobs" if job.body.prompt_logprobs is None else "prompt_logprobs"
            raise ApiError(400, f"{message} {remedy}", param)
