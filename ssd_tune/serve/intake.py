"""Receives request bodies, and lets large requests be prepared only one at a time.

That bounds the memory that parsing and tokenising take, and leaves the other threads to small requests.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect, Request

from ssd_tune.serve.errors import ApiError
from ssd_tune.serve.limits import Limits

LARGE = 64 * 2**10  # bytes of a body, or prompt tokens of all its completions
MAX_FULL_BODIES = 64  # what is being received or prepared may add up to this many times max_body_bytes


class Upload:
    """One request, from its first byte until the engine has it."""

    def __init__(self, request: Request, turn: asyncio.Lock) -> None:
        self.data = bytearray()
        self._request, self._turn, self._has_turn = request, turn, False

    async def wait_if_large(self, size: int) -> None:
        """Waits for the large requests that came earlier, if `size` makes this one large."""
        if size > LARGE and not self._has_turn:
            self._has_turn = await self._turn.acquire()
            if await self._request.is_disconnected():
                raise ClientDisconnect

    def end_turn(self) -> None:
        if self._has_turn:
            self._turn.release()


class Intake:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._turn = limits, asyncio.Lock()
        self._held_bytes = 0

    @asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[Upload]:
        upload = Upload(request, self._turn)
        try:
            await self._read(request, upload.data)
            yield upload
        except ClientDisconnect:
            raise ApiError(499, "The client left.") from None
        finally:
            upload.end_turn()
            self._held_bytes -= len(upload.data)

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
