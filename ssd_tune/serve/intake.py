"""Receives request bodies, and lets large requests be prepared only one at a time.

That bounds the memory that parsing and tokenising take. Grammars likewise compile only a few at a time, so
threads are always left for small, plain requests.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect, Request

from ssd_runtime.structured_outputs import StructuredOutputsParams
from ssd_tune.serve.access_log import CLIENT_LEFT
from ssd_tune.serve.errors import ApiError
from ssd_tune.serve.limits import Limits

LARGE = 64 * 2**10  # bytes of a body, or prompt tokens of all its completions
MAX_FULL_BODIES = 64  # what is being received or prepared may add up to this many times max_body_bytes
MAX_COMPILES = 2  # asyncio's pool has at least 5 threads
_LATEST_GRAMMARS = 64  # fewer than the engine keeps


class Upload:
    """One request, from its first byte until the engine has it."""

    def __init__(self, request: Request, large: asyncio.Semaphore, compiles: asyncio.Semaphore) -> None:
        self.data = bytearray()
        self._request, self._large, self._compiles = request, large, compiles
        self._turn: asyncio.Semaphore | None = None

    async def wait_if_large(self, size: int) -> None:
        """Waits for the large requests that came earlier, if `size` makes this one large."""
        if size > LARGE and self._turn is None:
            await self._take_turn(self._large)

    async def wait_to_compile(self) -> None:
        """Waits for a turn at compiling. Large requests go on meanwhile."""
        self.end_turn()
        await self._take_turn(self._compiles)

    def end_turn(self) -> None:
        if self._turn is not None:
            self._turn.release()
        self._turn = None

    async def _take_turn(self, turns: asyncio.Semaphore) -> None:
        await turns.acquire()
        self._turn = turns
        if await self._request.is_disconnected():
            raise ClientDisconnect


class Intake:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._large, self._compiles = asyncio.Semaphore(1), asyncio.Semaphore(MAX_COMPILES)
        self._compiled: dict[StructuredOutputsParams, None] = {}  # the latest last
        self._held_bytes = 0

    @asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[Upload]:
        upload = Upload(request, self._large, self._compiles)
        try:
            await self._read(request, upload.data)
            yield upload
        except ClientDisconnect:
            raise ApiError(CLIENT_LEFT, "The client left.", code="client_left") from None
        finally:
            upload.end_turn()
            self._held_bytes -= len(upload.data)

    @asynccontextmanager
    async def compiling(self, upload: Upload, grammar: StructuredOutputsParams | None) -> AsyncIterator[None]:
        """Holds a turn at compiling for the block, unless the engine has lately tried this grammar."""
        if grammar is not None and grammar not in self._compiled:
            await upload.wait_to_compile()
        yield
        if grammar is not None:
            self._compiled[grammar] = self._compiled.pop(grammar, None)
            if len(self._compiled) > _LATEST_GRAMMARS:
                del self._compiled[next(iter(self._compiled))]

    async def _read(self, request: Request, data: bytearray) -> None:
        limit, seconds = self._limits.max_body_bytes, self._limits.client_timeout
        self._check_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(seconds):
                async for chunk in request.stream():
                    data += chunk
                    self._held_bytes += len(chunk)
                    self._check_size(len(data))
                    if len(data) > LARGE and self._held_bytes > MAX_FULL_BODIES * limit:
                        message = "The server holds too many large requests. Retry later."
                        raise ApiError(429, message, code="queue_full")
        except TimeoutError:
            message = f"The body did not arrive within {seconds:g} s (client_timeout=). Send it again."
            raise ApiError(408, message, code="body_timeout") from None

    def _check_size(self, size: int) -> None:
        if size > self._limits.max_body_bytes:
            message = f"The body is over the limit of {self._limits.max_body_bytes} bytes (max_body_bytes=)."
            raise ApiError(413, f"{message} Send less.", code="body_too_large")
