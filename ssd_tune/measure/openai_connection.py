"""Requests to an OpenAI-compatible server: its URL, its key, its stream of events and its errors."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, ProxyHandler, Request, build_opener

from ssd_runtime.errors import EngineError, InputError

Event = tuple[float, dict[str, Any]]
"""The time.perf_counter() at which a chunk arrived, and the chunk."""

_MAX_LINE_BYTES = 2**24
LOOPBACK = ("localhost", "127.0.0.1", "::1")


class HttpFailure(EngineError):
    """The server answered with an error status. `retry_after` is the wait that it asked for, in seconds."""

    def __init__(self, message: str, status: int, retry_after: int | None) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


class _NoRedirects(HTTPRedirectHandler):
    """Refuses redirects, which would carry the API key to an address that the user did not give."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def api_base(url: str) -> str:
    """Returns the API's base URL, given a server's root, its /v1, or one of its endpoints."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise InputError("That is not a server's URL. Give one like http://127.0.0.1:8000/v1.", "against")
    if "@" in parts.netloc or parts.query:
        raise InputError("The URL must hold no password or query. Give an API key separately.", "against")
    path = parts.path.rstrip("/")
    for endpoint in ("/chat/completions", "/completions", "/models"):
        path = path.removesuffix(endpoint)
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


class Connection:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.url, self._api_key, self._timeout = api_base(url), (api_key or "").strip(), timeout
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise InputError("The API key must be one line of ASCII text.", "api_key")
        proxies = ProxyHandler({} if urlsplit(self.url).hostname in LOOPBACK else None)
        self._opener = build_opener(proxies, _NoRedirects)

    def model_names(self) -> list[str]:
        with self._open("/models") as response:
            return [str(entry["id"]) for entry in json.loads(response.read(_MAX_LINE_BYTES))["data"]]

    @contextmanager
    def stream(self, path: str, body: Mapping[str, Any]) -> Iterator[Iterator[Event]]:
        """Posts the body. Read the events inside the block, which turns a malformed one into an error."""
        with self._open(path, body) as response:
            yield self._events(response)

    def _events(self, response: HTTPResponse) -> Iterator[Event]:
        while line := response.readline(_MAX_LINE_BYTES):
            now = time.perf_counter()
            if line.startswith(b"data:"):
                data = line.removeprefix(b"data:").strip()
                if data == b"[DONE]":
                    return
                if (event := json.loads(data)).get("error"):
                    raise self.failure(f"failed in mid-stream: {_message(event)}")
                yield now, event

    @contextmanager
    def _open(self, path: str, body: Mapping[str, Any] | None = None) -> Iterator[HTTPResponse]:
        # Some gateways refuse urllib's own user agent.
        headers = {"Content-Type": "application/json", "User-Agent": "ssd-tune"}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        request = Request(self.url + path, None if body is None else json.dumps(body).encode(), headers)
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                yield response
        except HTTPError as error:
            with error:
                detail = error.read(2**16).decode(errors="replace")
            if error.code == HTTPStatus.UNAUTHORIZED:
                cause = "refused the API key" if self._api_key else "needs an API key"
                raise InputError(f"{self.url} {cause} (HTTP {error.code}).", "api_key") from None
            message = self._describe(f"answered {path} with HTTP {error.code}: {_message(detail)}")
            if error.code == HTTPStatus.FORBIDDEN:
                raise InputError(message, "api_key") from None
            wait = error.headers.get("Retry-After", "")
            raise HttpFailure(message, error.code, int(wait[:9]) if wait.isdecimal() else None) from None
        except (OSError, HTTPException) as error:
            raise self.failure(f"did not answer: {getattr(error, 'reason', error)}.") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self.failure(f"did not answer {path} in OpenAI's format.") from None

    def failure(self, what: str) -> EngineError:
        return EngineError(self._describe(what))

    def _describe(self, what: str) -> str:
        """Returns a message without the API key or control characters: a server's words may hold both."""
        if self._api_key:
            what = what.replace(self._api_key, "[key]")
        return f"{self.url} {''.join(c if c.isprintable() else ' ' for c in what[:400])}"


def _message(body: Any) -> str:
    """Returns the message in an error body, or the body itself if it has another shape."""
    try:
        return str((json.loads(body) if isinstance(body, str) else body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return str(body)
