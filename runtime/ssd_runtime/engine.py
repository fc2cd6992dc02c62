"""The engine that programs call. Every method is safe to call from any thread."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.errors import EngineError, InputError
from ssd_runtime.loop import startup
from ssd_runtime.loop.core import Core
from ssd_runtime.loop.startup import ModelLike, PathLike
from ssd_runtime.loop.thread import EngineThread
from ssd_runtime.models.reduce_methods import ReduceShape
from ssd_runtime.outputs import Delta, Output, Status
from ssd_runtime.placement import Binding
from ssd_runtime.policy import Policy
from ssd_runtime.requests.inputs import InputProcessor, Prompt, as_prompts
from ssd_runtime.sampling_params import SamplingParams
from ssd_runtime.spec import EngineSpec, Options, Tiles
from ssd_runtime.structured_outputs import StructuredOutputsParams
from ssd_runtime.timeline import Span

Params = SamplingParams | Sequence[SamplingParams] | None
Conversation = Sequence[Mapping[str, Any]]
Chats = Conversation | Sequence[Conversation]
Keywords = Mapping[str, Any] | None


@dataclass(frozen=True)
class Ticket:
    cancel: Callable[[], None]
    """Ends the requests that are still going; each gets a last delta, with reason "cancelled"."""


class Engine:
    def __init__(
        self,
        spec: EngineSpec,
        *,
        binding: Binding | None = None,
        options: Options | None = None,
        digest: str | None = None,
    ) -> None:
        """Loads the models and captures every step, so that no request waits for either."""
        self.options, self.digest = options or Options(), digest
        self.spec, self.binding = startup.prepare(spec, binding)
        capacity, queue = self.spec.capacity, self.options.max_queue
        max_requests = None if queue is None else queue + capacity.max_batch
        self._thread = EngineThread(partial(Core, self.spec, self.binding, self.options), max_requests)
        self._close = weakref.finalize(self, self._thread.close)
        try:
            self.tokenizer = Tokenizer.find(spec.target)
            self._input_processor = InputProcessor(read_config(spec.target), capacity, self.tokenizer)
            self._thread.await_loaded()
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_config(cls, path: PathLike, **settings: Any) -> Self:
        """Loads a frozen file, or from a folder the one for this hardware and `model=`.

        `allow=["hardware"]` and its like waive a check, `mode="ar"` loads no draft, `target=` and `draft=`
        name models that have moved, and `max_context=` sets the longest request. `max_batch=`,
        `prefill_chunk=`, `proposer=`, `min_confidence=` and `tree_nodes=` replace the tuned ones. Other
        keywords are fields of `Options`.
        """
        spec, binding, options, digest = startup.arguments_from_config(path, **settings)
        return cls(spec, binding=binding, options=options, digest=digest)

    @classmethod
    def from_models(cls, target: ModelLike, draft: ModelLike | None = None, **settings: Any) -> Self:
        """Loads an untuned engine, by default in mode "ssd" with a draft, "ar" without, and "sd" for lookup.

        Keywords are the fields of `Strategy`, `Capacity` and `Options`, and `policy`, `placement`,
        `binding`, `numerics`, `tiles` and `int8_draft`. `quantize="int8"` or `"int4"` rounds the target.
        `draft="self"` drafts with the target's weights rounded to int4, or with `int8_draft` to int8.
        """
        spec, binding, options = startup.arguments_from_models(target, draft, **settings)
        return cls(spec, binding=binding, options=options)

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Output]:
        """Returns one output per prompt, in order. A prompt is a string or a list of token ids."""
        batch = as_prompts(prompts)
        ends: SimpleQueue[tuple[int, Output | EngineError]] = SimpleQueue()

        def deliver(index: int, event: Delta | EngineError) -> None:
            end = event.output if isinstance(event, Delta) else event
            if end:
                ends.put((index, end))

        ticket = self.submit(batch, params, deliver)
        outputs = {}
        try:
            for _ in batch:
                index, end = ends.get()
                if isinstance(end, EngineError):
                    raise end
                outputs[index] = end
        except BaseException:
            ticket.cancel()
            raise
        return [outputs[index] for index in range(len(batch))]

    def chat(
        self, messages: Chats, params: Params = None, chat_template_kwargs: Keywords = None
    ) -> list[Output]:
        """Returns one output per conversation, as `generate` does, after the target's chat template."""
        return self.generate(self.chat_prompts(messages, chat_template_kwargs), params)

    def chat_prompts(self, messages: Chats, chat_template_kwargs: Keywords = None) -> list[list[int]]:
        """Returns the token ids of each conversation, ready for `generate`, `stream` or `submit`."""
        if self.tokenizer is None:
            raise InputError("This model has no tokenizer. Give prompts as token ids.", "messages")
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if several else [messages]
        return [self.tokenizer.encode_chat(each, **(chat_template_kwargs or {})) for each in conversations]

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Iterator[Delta]:
        """Yields deltas; the last carries the `Output`. Closing the iterator cancels the request."""
        events: SimpleQueue[Delta | EngineError] = SimpleQueue()
        ticket = self.submit([prompt], params, lambda _, event: events.put(event))
        try:
            while True:
                event = events.get()
                if isinstance(event, EngineError):
                    raise event
                yield event
                if event.output:
                    return
        finally:
            ticket.cancel()

    def submit(
        self, prompts: Sequence[Prompt], params: Params, deliver: Callable[[int, Delta | EngineError], None]
    ) -> Ticket:
        """Queues all the prompts or none. `deliver(index, event)` runs on the engine's thread: be quick."""
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(one, SamplingParams) for one in each):
            raise InputError(
                f"Give one SamplingParams, or one for each of the {len(prompts)} prompts.", "params"
            )
        requests = [
            self._input_processor.request(prompt, one, partial(deliver, index))
            for index, (prompt, one) in enumerate(zip(prompts, each, strict=True))
        ]
        self._thread.submit(requests)
        return Ticket(partial(self._thread.cancel, requests))

    def reconfigure(
        self,
        policy: Policy | None = None,
        tiles: Tiles | None = None,
        *,
        max_batch: int | None = None,
        prefill_chunk: int | None = None,
    ) -> None:
        """Changes how an idle engine decodes, without loading its models again.

        Buffers only grow and captured steps are kept, so load with the widest policy that will be used.
        `max_batch` and `prefill_chunk` capture nothing, and may be at most what it was loaded with.
        A larger tree or fan-out replaces a KV pool, whose cached prefixes are then computed again.
        If the new steps cannot be captured, for lack of memory or a bad tile, the engine stops.
        """
        startup.check_types(policy=policy, tiles=tiles)

        def change(core: Core) -> EngineSpec | InputError:
            try:
                spec = core.changed_spec(policy, tiles, max_batch, prefill_chunk)
            except InputError as refusal:
                return refusal  # raising it here would stop the engine
            core.reconfigure(spec)
            return spec

        result = self._thread.call(change, stop_on_error=True)
        if isinstance(result, InputError):
            raise result
        self.spec = result

    def prepare_grammars(self, forms: Iterable[StructuredOutputsParams] = ()) -> None:
        """Does now the set-up for `structured_outputs`, which would pause other requests at its first use."""
        with suppress(InputError):  # a request that needs a grammar will get it
            self._input_processor.grammars.prepare()
            for form in forms:  # so that a request's time does not include compiling it
                self._input_processor.grammars.matcher(form)

    def clear_prefix_cache(self) -> None:
        self._thread.call(lambda core: core.scheduler.clear_prefix_cache())

    @contextmanager
    def timeline(self) -> Iterator[list[Span]]:
        """Records what the target and the draft do. The list is complete once the block ends."""
        spans: list[Span] = []
        self._thread.call(lambda core: core.record(spans))
        try:
            yield spans
        finally:
            if not self.status().failure:
                self._thread.call(lambda core: core.record(None))

    def status(self) -> Status:
        return self._thread.status()

    @property
    def max_context(self) -> int:
        return self.spec.capacity.max_context

    @property
    def backend_name(self) -> str:
        """The back end in use: the spec's, or the reference if the spec's could not run."""
        return self._thread.call(lambda core: core.target.backend.numerics.backend)

    @property
    def fast_paths(self) -> tuple[str, ...]:
        """The GPU's fast paths that passed their check, and that the target uses."""
        return self._thread.call(lambda core: core.target.fast_paths)

    @property
    def reduction(self) -> ReduceShape | None:
        """The ways in which the target's ranks can add their partial sums. None on one rank."""
        return self._thread.call(lambda core: core.target.tiling.reduction)

    @property
    def sum_order(self) -> str | None:
        """A key that is equal for engines that give the same tokens. None if tokens vary with the batch."""
        return self._thread.call(lambda core: core.target.sum_order())

    @property
    def draft_pid(self) -> int | None:
        return self._thread.call(lambda core: core.proposer.status().pid)

    @property
    def rank_pids(self) -> tuple[int, ...]:
        return self._thread.call(lambda core: core.group.pids if core.group else ())

    def close(self) -> None:
        """Fails the requests that remain, stops the workers and frees the models."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
