"""Closes connections on which no request comes. They would use up the descriptors that others need.

uvicorn times only the silence after an answer: not a new connection's, nor that after part of a request.
"""

from collections.abc import Iterable
from typing import Any

IDLE_SECONDS = 75  # longer than the idle time of common clients and load balancers


class IdleConnections:
    def __init__(self) -> None:
        self._idle: dict[object, float] = {}  # seconds, by a connection's latest request or else by itself

    def sweep(self, connections: Iterable[Any], seconds: float) -> None:
        """Charges `seconds` to each of uvicorn's connections that has no request in flight."""
        earlier, self._idle = self._idle, {}
        for connection in connections:
            request = connection.cycle
            if request is None or request.response_complete:
                key = request or connection
                self._idle[key] = earlier.get(key, 0) + seconds
                if self._idle[key] > IDLE_SECONDS:
                    connection.transport.close()
