"""Sends an answer to its client, and cancels it the moment that the client goes away."""

import asyncio
import json
from collections.abc import AsyncIterator

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ssd_tune.serve.answer import Answer
from ssd_tune.serve.bodies import Body
from ssd_tune.serve.errors import ApiError
from ssd_tune.serve.replies import Json, Reply
from ssd_tune.serve.slow_readers import SlowReaders
from ssd_tune.serve.writing import SliceWriter, json_pieces

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_CHUNKED_ABOVE = 2**18  # bytes; a smaller whole answer has a Content-Length


def _event(data: Json) -> str:
    """Returns a server-sent event. It is ASCII, since some clients end a line at U+2028 and its like."""
    return f"data: {json.dumps(data, separators=(',', ':'), default=list)}\n\n"


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _prefixed(start: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield start
    async for data in rest:
        yield data


class AnswerResponse(Response):
    def __init__(
        self, answer: Answer, body: Body, reply: Reply, slow_readers: SlowReaders, writer: SliceWriter
    ) -> None:
        super().__init__()
        self._answer, self._request, self._reply = answer, body, reply
        self._slow_readers, self._writer = slow_readers, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        collecting = asyncio.create_task(self._answer.collect())
        sending = asyncio.create_task(self._send(scope, receive, send))
        watching = asyncio.create_task(_disconnect(receive))
        try:
            with self._slow_readers.watching(scope["client"], self._answer):
                await asyncio.wait((sending, watching), return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            for task in (sending, watching, collecting):
                task.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._request.stream:
            stream = StreamingResponse(self._events(), 200, _STREAM_HEADERS, media_type="text/event-stream")
            await stream.stream_response(send)
            return
        try:
            slices = self._writer.slices(json_pieces(self._reply.whole(await self._answer.outputs())))
        except ApiError as error:
            await error.response(scope, receive, send)
            return
        start = b""
        async for data in slices:
            start += data
            if len(start) > _CHUNKED_ABOVE:
                chunked = StreamingResponse(_prefixed(start, slices), media_type="application/json")
                await chunked.stream_response(send)
                return
        await Response(start, media_type="application/json")(scope, receive, send)

    async def _events(self) -> AsyncIterator[str | bytes]:
        try:
            async for batch in self._answer.batches():
                async for data in self._writer.slices(_event(self._reply.chunk(*each)) for each in batch):
                    yield data
            if self._request.stream_options.include_usage:
                yield _event(self._reply.usage_chunk())
        except ApiError as error:
            yield _event(error.body)
        yield "data: [DONE]\n\n"
