"""Gives each request an id, and logs one line when it ends. No line holds text of a prompt or an output."""

import logging
import re
import time
import uuid
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)
PROBES = ("/health", "/ready", "/metrics")
CLIENT_LEFT = 499  # nginx's status for a client that left before its answer began
_SCOPE_KEY = "ssd_tune.record"
_ID_HEADER = b"x-request-id"
_SAFE_ID = re.compile(r"[A-Za-z0-9_.:/+=@-]{1,128}")
_SAFE_PARAM = re.compile(r"[A-Za-z0-9_.\[\]]{1,64}")
_MAX_ROUTE = 128


@dataclass
class Record:
    """What is known of a request so far. Times are `time.perf_counter()`."""

    arrival: float = field(default_factory=time.perf_counter)
    request_id: str | None = None
    status: int = CLIENT_LEFT
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    first_token: float | None = None
    error: str | None = None
    param: str | None = None

    @staticmethod
    def of(scope: Scope) -> "Record":
        record: Record = scope[_SCOPE_KEY]
        return record

    def offer_id(self, given: object) -> None:
        """Takes the first id that is safe both in a header and in a line of the log."""
        if self.request_id is None and isinstance(given, str) and _SAFE_ID.fullmatch(given):
            self.request_id = given

    def final_id(self) -> str:
        self.request_id = self.request_id or uuid.uuid4().hex
        return self.request_id

    def line(self, scope: Scope) -> str:
        values = {
            "id": self.final_id(),
            "method": scope["method"][:16],
            "route": quote(scope["path"][:_MAX_ROUTE]),
            "status": self.status,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "output_tokens": self.output_tokens,
            "ttft_ms": self.first_token and self._milliseconds(self.first_token),
            "latency_ms": self._milliseconds(time.perf_counter()),
            "error": self.error,
            "param": self.param if self.param and _SAFE_PARAM.fullmatch(self.param) else None,
        }
        return " ".join(f"{name}={value}" for name, value in values.items() if value is not None)

    def _milliseconds(self, moment: float) -> str:
        return f"{1000 * (moment - self.arrival):.1f}"


class AccessLogMiddleware:
    def __init__(self, app: ASGIApp, enabled: bool) -> None:
        self._app, self._enabled = app, enabled
        self._probe_statuses: dict[str, int] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope[_SCOPE_KEY] = Record()
        record.offer_id(dict(scope["headers"]).get(_ID_HEADER, b"").decode("latin-1"))
        complete = False

        async def send_and_note(message: Message) -> None:
            nonlocal complete
            if message["type"] == "http.response.start":
                record.status = message["status"]
                headers = [*message.get("headers", ()), (_ID_HEADER, record.final_id().encode())]
                message = {**message, "headers": headers}
            else:
                complete = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        except Exception:
            record.error = "server_error"
            raise
        finally:
            if not complete:
                record.error = record.error or "client_left"
            if self._enabled and self._is_worth_logging(scope["path"], record.status):
                logger.info("%s", record.line(scope))

    def _is_worth_logging(self, path: str, status: int) -> bool:
        """Returns False for a probe that got the same status as the last time."""
        if path not in PROBES:
            return True
        last, self._probe_statuses[path] = self._probe_statuses.get(path), status
        return status != last
