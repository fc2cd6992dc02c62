"""Every failure as an HTTP status with OpenAI's error body."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from ssd_runtime.errors import EngineError, InputError, NonfiniteLogits, Overloaded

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
            case EngineError():
                return cls(503, str(error), code="engine_stopped")
            case HTTPException():
                return cls(error.status_code, f"{error.detail}. See /v1/completions, /v1/chat/completions.")
        return cls(500, "The server failed. Its log has the cause.")

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        param = None if self.param is None else self.param[:_MAX_MESSAGE]
        message = str(self)[:_MAX_MESSAGE]
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}

    @property
    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))
