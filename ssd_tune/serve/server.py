"""Runs the server: it answers probes while the engine loads, then serves, and drains on a signal."""

import asyncio
import logging
import signal
import socket
import time
from collections.abc import Callable
from types import FrameType

import uvicorn

from ssd_runtime.async_engine import AsyncEngine
from ssd_tune.serve.admission import DrainState
from ssd_tune.serve.app import create_app
from ssd_tune.serve.limits import Limits

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3  # for clients to take their error once the drain has timed out


class Server(uvicorn.Server):
    """A uvicorn server that keeps its port open after a signal, so that /ready can say "draining"."""

    def __init__(
        self, engine: AsyncEngine, limits: Limits, served_name: str | None = None, api_key: str | None = None
    ) -> None:
        self._engine, self._drain, self._drain_timeout = engine, DrainState(), limits.drain_timeout
        self._deadline = 0.0
        config = uvicorn.Config(
            create_app(engine, self._drain, limits, served_name, api_key),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=75,  # longer than the idle time of common clients and load balancers
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self._engine.loaded:  # nothing to drain, and workers end with their parent
            signal.signal(sig, signal.SIG_DFL)
            signal.raise_signal(sig)
            raise SystemExit(128 + sig)  # a container's first process outlives the default action
        self._deadline = 0.0 if self._drain.draining else time.monotonic() + self._drain_timeout
        self._drain.draining = True

    async def serve_until_drained(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        """Loads the engine and serves until a drain ends. An error in loading is raised."""
        supervising = asyncio.create_task(self._supervise(on_ready))
        await self.serve([listener])
        await supervising

    async def _supervise(self, on_ready: Callable[[], None]) -> None:
        drain = self._drain
        try:
            async with self._engine:
                on_ready()
                while not drain.draining:
                    await asyncio.sleep(_POLL_SECONDS)
                logger.info("Draining; requests in flight: %d. Signal again to stop now.", drain.in_flight)
                while drain.in_flight and time.monotonic() < self._deadline:
                    await asyncio.sleep(_POLL_SECONDS)
                if drain.in_flight:
                    logger.warning("Stopping; requests unfinished: %d.", drain.in_flight)
        finally:
            self.should_exit = True
