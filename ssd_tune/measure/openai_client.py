"""Measures any OpenAI-compatible server from outside, by the times at which its stream arrives."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, ProxyHandler, Request, build_opener

from ssd_runtime.errors import EngineError, InputError

RemotePrompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text and token ids go to /completions as they are. Messages go to /chat/completions."""

_MAX_LINE_BYTES = 2**24
LOOPBACK = ("localhost", "127.0.0.1", "::1")


class HttpFailure(EngineError):
    """The server answered with an error status. `retry_after` is the wait that it asked for, in seconds."""

    def __init__(self, message: str, status: int, retry_after: int | None) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


@dataclass(frozen=True)
class RemoteReply:
    """One request. Times are time.perf_counter()."""

    sent: float
    first_token_time: float
    last_token_time: float
    tokens: int
    decode_tokens: int
    """Those that came after the first piece of text."""
    text: str
    cached_tokens: int | None = None
    """Prompt tokens that the server says its prefix cache held, if it says."""
    prompt_tokens: int | None = None

    @property
    def time_to_first_token(self) -> float:
        return self.first_token_time - self.sent

    @property
    def decode_seconds(self) -> float:
        return self.last_token_time - self.first_token_time


@dataclass(frozen=True)
class RemoteMeasurement:
    replies: tuple[RemoteReply, ...]

    @property
    def tokens(self) -> int:
        return sum(reply.tokens for reply in self.replies)

    @property
    def seconds(self) -> float:
        """From the first request to the last token."""
        return max(each.last_token_time for each in self.replies) - min(each.sent for each in self.replies)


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


class RemoteServer:
    """Sends streamed requests to one model of a server. With no `model`, it asks the server for its only one.

    Tokens are counted from the server's `usage`, never from the number of chunks. `count_tokens` counts a
    text's tokens: it serves where `usage` is missing, and finds a first chunk that holds several tokens.
    `extra` adds fields to every request.
    """

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        count_tokens: Callable[[str], int] | None = None,
        extra: Mapping[str, Any] | None = None,
        timeout: float = 300.0,
    ) -> None:
        self.url = api_base(url)
        self._api_key = (api_key or "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise InputError("The API key must be one line of ASCII text.", "api_key")
        self._count_tokens, self._extra, self._timeout = count_tokens, dict(extra or {}), timeout
        proxies = ProxyHandler({} if urlsplit(self.url).hostname in LOOPBACK else None)
        self._opener = build_opener(proxies, _NoRedirects)
        self.model = model or self._only_model()

    def measure(
        self,
        prompts: Sequence[RemotePrompt],
        *,
        max_tokens: int,
        temperature: float = 0.0,
        seed: int | None = None,
        concurrency: int = 1,
        fields: Mapping[str, Any] | None = None,
        own_fields: Sequence[Mapping[str, Any]] = (),
        times: Sequence[float] = (),
    ) -> RemoteMeasurement:
        """Sends each prompt once, with `concurrency` in flight, and none before its seconds in `times`.

        Prompt i gets `seed` + i, `fields` and `own_fields[i]`.
        """

        def ask(index: int) -> RemoteReply:
            settings = {"max_tokens": max_tokens, "temperature": temperature, **(fields or {})}
            settings |= own_fields[index] if own_fields else {}
            return self._ask(prompts[index], settings if seed is None else settings | {"seed": seed + index})

        pool, start, replies = ThreadPoolExecutor(concurrency), time.perf_counter(), []
        try:
            for index in range(len(prompts)):
                if times:
                    time.sleep(max(0.0, start + times[index] - time.perf_counter()))
                replies.append(pool.submit(ask, index))
            return RemoteMeasurement(tuple(each.result() for each in replies))
        except HttpFailure:
            pool.shutdown(cancel_futures=True)  # the other requests would disturb a second attempt
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _only_model(self) -> str:
        try:
            with self._open("/models") as response:
                names = [str(entry["id"]) for entry in json.loads(response.read(_MAX_LINE_BYTES))["data"]]
        except EngineError as error:
            raise InputError(f"{error} Check the URL, and that the server is up.", "against") from None
        if len(names) != 1:
            listed = ", ".join(names[:10]) or "none"
            raise InputError(f"Name the model to measure: {self.url} serves {listed}.", "model")
        return names[0]

    def _ask(self, prompt: RemotePrompt, settings: Mapping[str, Any]) -> RemoteReply:
        is_chat = any(isinstance(item, Mapping) for item in prompt[:1])
        body = {
            "model": self.model,
            "messages" if is_chat else "prompt": prompt,
            "stream": True,
            "stream_options": {"include_usage": True},
            **settings,
            **self._extra,
        }
        pieces: list[tuple[float, str]] = []
        usage: Mapping[str, Any] = {}
        finished = None
        sent = time.perf_counter()
        with self._open("/chat/completions" if is_chat else "/completions", body) as response:
            for now, event in _events(response):
                if event.get("error"):
                    raise self._failure(f"failed in mid-stream: {_message(event)}")
                usage = event.get("usage") or usage
                for choice in event.get("choices") or ():
                    if text := _text(choice):
                        pieces.append((now, text))
                    if choice.get("finish_reason"):
                        finished = now
            if finished is None:
                raise self._failure("ended its stream before the answer was finished.")
            return self._reply(sent, pieces, finished, usage)

    def _reply(
        self, sent: float, pieces: list[tuple[float, str]], finished: float, usage: Mapping[str, Any]
    ) -> RemoteReply:
        text = "".join(piece for _, piece in pieces)
        tokens = usage.get("completion_tokens")
        if tokens is None:
            if self._count_tokens is None:
                raise self._failure("reports no usage in a stream, so its tokens cannot be counted.")
            tokens = self._count_tokens(text)
        counts = (usage.get("prompt_tokens_details") or {}).get("cached_tokens"), usage.get("prompt_tokens")
        cached, read = (None if count is None else int(count) for count in counts)
        if len(pieces) < 2:
            arrived = pieces[0][0] if pieces else finished
            return RemoteReply(sent, arrived, arrived, int(tokens), 0, text, cached, read)
        first_time, first_text = pieces[0]
        first_tokens = max(1, self._count_tokens(first_text)) if self._count_tokens else 1
        later_tokens = max(0, tokens - first_tokens)
        return RemoteReply(sent, first_time, finished, int(tokens), later_tokens, text, cached, read)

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
            raise self._failure(f"did not answer: {getattr(error, 'reason', error)}.") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._failure(f"did not answer {path} in OpenAI's format.") from None

    def _failure(self, what: str) -> EngineError:
        return EngineError(self._describe(what))

    def _describe(self, what: str) -> str:
        """Returns a message without the API key or control characters: a server's words may hold both."""
        if self._api_key:
            what = what.replace(self._api_key, "[key]")
        return f"{self.url} {''.join(c if c.isprintable() else ' ' for c in what[:400])}"


def _events(response: HTTPResponse) -> Iterator[tuple[float, dict[str, Any]]]:
    while line := response.readline(_MAX_LINE_BYTES):
        now = time.perf_counter()
        if line.startswith(b"data:"):
            data = line.removeprefix(b"data:").strip()
            if data == b"[DONE]":
                return
            yield now, json.loads(data)


def _text(choice: Mapping[str, Any]) -> str:
    """Returns a chunk's text, with any reasoning and tool calls: those are decoded too."""
    delta = choice.get("delta") or {}
    thought = delta.get("reasoning_content") or delta.get("reasoning") or ""
    functions = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
    calls = "".join(function.get(key) or "" for function in functions for key in ("name", "arguments"))
    return str(thought + (delta.get("content") or choice.get("text") or "") + calls)


def _message(body: Any) -> str:
    """Returns the message in an error body, or the body itself if it has another shape."""
    try:
        return str((json.loads(body) if isinstance(body, str) else body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return str(body)
