"""Sends a generation to its client, and cancels it the moment that the client goes away."""

import asyncio
import json
from collections.abc import AsyncIterator

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ssd_runtime.async_engine import Generation
from ssd_runtime.errors import EngineError
from ssd_runtime.outputs import Delta
from ssd_tune.serve.bodies import Body
from ssd_tune.serve.errors import ApiError
from ssd_tune.serve.metrics import ServerMetrics
from ssd_tune.serve.replies import Json, Reply

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def _event(data: Json) -> str:
    """Returns a server-sent event. It is ASCII, since some clients end a line at U+2028 and its like."""
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class GenerationResponse(Response):
    def __init__(self, generation: Generation, body: Body, reply: Reply, metrics: ServerMetrics) -> None:
        super().__init__()
        self._generation, self._request, self._reply, self._metrics = generation, body, reply, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._generation:
            sending = asyncio.create_task(self._send(scope, receive, send))
            watching = asyncio.create_task(_disconnect(receive))
            try:
                await asyncio.wait((sending, watching), return_when=asyncio.FIRST_COMPLETED)
                if sending.done():
                    sending.result()
            finally:
                sending.cancel()
                watching.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._request.stream:
            stream = StreamingResponse(self._events(), 200, _STREAM_HEADERS, media_type="text/event-stream")
            await stream.stream_response(send)
            return
        try:
            outputs = {index: delta.output async for index, delta in self._deltas() if delta.output}
            ordered = [outputs[index] for index in sorted(outputs)]
            response = await asyncio.to_thread(lambda: JSONResponse(self._reply.whole(ordered)))
        except EngineError as error:
            response = ApiError.of(error).response
        await response(scope, receive, send)

    async def _events(self) -> AsyncIterator[str]:
        try:
            async for index, delta in self._deltas():
                yield _event(self._reply.chunk(index, delta))
            if self._request.stream_options.include_usage:
                yield _event(self._reply.usage_chunk())
        except EngineError as error:
            yield _event(ApiError.of(error).body)
        yield "data: [DONE]\n\n"

    async def _deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        async for index, delta in self._generation:
            if delta.output:
                if delta.output.finish_reason == "cancelled":
                    raise EngineError("The server stopped before the answer was finished.")
                self._metrics.observe(delta.output)
            yield index, delta
