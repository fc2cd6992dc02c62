"""The engine for asyncio services. It belongs to no event loop, so any number of them may share one."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self

from ssd_runtime.errors import EngineError
from ssd_runtime.outputs import Delta, Output, Status
from ssd_runtime.sampling_params import SamplingParams
from ssd_runtime.workers.threads import in_thread

if TYPE_CHECKING:
    from ssd_runtime.engine import Chats, Engine, Keywords, Params, Ticket
    from ssd_runtime.loop.startup import ModelLike, PathLike
    from ssd_runtime.requests.inputs import Prompt


def _engine_class() -> type[Engine]:
    """Imports `Engine`. That takes seconds because of torch, so it is done on the loading thread."""
    from ssd_runtime.engine import Engine

    return Engine


class Generation:
    """Requests admitted together. Yields (index, delta) until all have ended; leaving `with` cancels them."""

    def __init__(self, count: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._arrivals: asyncio.Queue[tuple[int, Delta | EngineError]] = asyncio.Queue()
        self._unfinished = count
        self._ticket: Future[Ticket] = Future()

    def cancel(self) -> None:
        """Frees the requests' slots and pages. Safe from any thread, and before they have been admitted."""
        self._ticket.add_done_callback(lambda admitted: admitted.result().cancel())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._unfinished:
            self.cancel()
        self._ticket = Future()  # its requests refer back here: the cycle would keep their outputs alive

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Delta]:
        if not self._unfinished:
            raise StopAsyncIteration
        index, arrival = await self._arrivals.get()
        if isinstance(arrival, EngineError):
            self._unfinished = 0
            self.cancel()
            raise arrival
        if arrival.output is not None:
            self._unfinished -= 1
        return index, arrival

    def _admit(self, engine: Engine, prompts: Sequence[Prompt], params: Params) -> None:
        self._ticket.set_result(engine.submit(prompts, params, self._deliver))

    def _deliver(self, index: int, arrival: Delta | EngineError) -> None:
        try:
            self._loop.call_soon_threadsafe(self._arrivals.put_nowait, (index, arrival))
        except RuntimeError:  # the loop is closed, so nobody is listening
            self.cancel()


class AsyncEngine:
    """An `Engine` whose methods are awaited. Cancelling a task, or closing a stream, cancels its requests.

    `from_config` and `from_models` return at once and load on a thread. `await` the result, or enter it
    with `async with`, to wait for that; requests wait for it by themselves.
    """

    def __init__(self, load: Callable[[], Engine]) -> None:
        self._loading = in_thread(load)

    @classmethod
    def from_config(cls, path: PathLike, **settings: Any) -> Self:
        """Starts loading a frozen file, with the arguments of `Engine.from_config`."""
        return cls(lambda: _engine_class().from_config(path, **settings))

    @classmethod
    def from_models(cls, target: ModelLike, draft: ModelLike | None = None, **settings: Any) -> Self:
        """Starts loading an untuned engine, with the arguments of `Engine.from_models`."""
        return cls(lambda: _engine_class().from_models(target, draft, **settings))

    @property
    def loaded(self) -> bool:
        return self._loading.done() and self._loading.exception() is None

    @property
    def engine(self) -> Engine:
        """The engine underneath, for its `spec`, `tokenizer`, `max_context` and `digest`."""
        if not self._loading.done():
            raise EngineError("The engine is still loading. Await it first.")
        return self._loading.result()

    def status(self) -> Status:
        return self.engine.status()

    async def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Output]:
        await self
        from ssd_runtime.requests.inputs import as_prompts

        batch = as_prompts(prompts)
        with await self.submit(batch, params) as generation:
            outputs = {index: delta.output async for index, delta in generation if delta.output}
        return [outputs[index] for index in range(len(batch))]

    async def chat(
        self, messages: Chats, params: Params = None, chat_template_kwargs: Keywords = None
    ) -> list[Output]:
        return await self.generate(await self.chat_prompts(messages, chat_template_kwargs), params)

    async def chat_prompts(self, messages: Chats, chat_template_kwargs: Keywords = None) -> list[list[int]]:
        """Returns the token ids of each conversation, ready for `generate`, `stream` or `submit`."""
        return await asyncio.to_thread((await self).engine.chat_prompts, messages, chat_template_kwargs)

    async def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Delta, None]:
        with await self.submit([prompt], params) as generation:
            async for _, delta in generation:
                yield delta

    async def submit(self, prompts: Sequence[Prompt], params: Params = None) -> Generation:
        """Admits all the prompts or none, as `Engine.submit` does. Use the result in `with`."""
        engine = (await self).engine
        generation = Generation(len(prompts))
        try:
            await asyncio.to_thread(generation._admit, engine, prompts, params)
        except asyncio.CancelledError:
            generation.cancel()
            raise
        return generation

    async def close(self) -> None:
        """Ends the requests in flight and the workers. A load in progress finishes first."""
        await asyncio.wrap_future(in_thread(self._close_once_loaded))

    def _close_once_loaded(self) -> None:
        if self._loading.exception() is None:
            self._loading.result().close()

    def __await__(self) -> Generator[Any, None, Self]:
        if not self.loaded:
            yield from asyncio.wrap_future(self._loading).__await__()
        return self

    async def __aenter__(self) -> Self:
        try:
            return await self
        except asyncio.CancelledError:
            in_thread(self._close_once_loaded)
            raise

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
