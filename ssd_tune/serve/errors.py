"""Every failure as an HTTP status with OpenAI's error body."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from ssd_runtime.errors import EngineError, GrammarFailed, InputError, NonfiniteLogits, Overloaded
from ssd_tune.serve.access_log import Record

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_MAX_MESSAGE = 1000  # a message may quote the value that it refuses


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case InputError():
                named = error.field is None or error.field in str(error)
                return cls(400, str(error) if named else f"{error.field}: {error}", error.field)
            case Overloaded():
                return cls(429, str(error), code="queue_full")
            case NonfiniteLogits():
                return cls(500, str(error), code="nonfinite_logits")
            case GrammarFailed():  # a retry would fail alike, and clients retry a 500
                return cls(400, str(error), code="grammar_failed")
            case EngineError():
                return cls(503, str(error), code="engine_stopped")
            case HTTPException():
                message = f"{error.detail}. See /v1/completions, /v1/chat/completions, /v1/responses."
                return cls(error.status_code, message, code=HTTPStatus(error.status_code).name.lower())
        return cls(500, "The server failed. Its log has the cause.")

    @property
    def kind(self) -> str:
        return _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")

    @property
    def body(self) -> dict[str, Any]:
        param = None if self.param is None else self.param[:_MAX_MESSAGE]
        message = str(self)[:_MAX_MESSAGE]
        return {"error": {"message": message, "type": self.kind, "param": param, "code": self.code}}

    def note_in(self, record: Record) -> None:
        """Gives the access log the code and the field. The message may quote the user's text."""
        record.error, record.param = self.code or self.kind, self.param


class ErrorResponse(JSONResponse):
    def __init__(self, error: ApiError) -> None:
        super().__init__(error.body, error.status, _HEADERS.get(error.status))
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._error.note_in(Record.of(scope))
        await super().__call__(scope, receive, send)


@contextmanager
def naming_field(grammar_field: str) -> Iterator[None]:
    """Makes a grammar's error name the field that the client sent, in place of the library's own."""
    try:
        yield
    except InputError as error:
        if error.field != "structured_outputs":
            raise
        raise InputError(str(error), grammar_field) from None
