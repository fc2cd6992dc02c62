"""Measures any OpenAI-compatible server from outside, by the times at which its stream arrives."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ssd_runtime.errors import EngineError, InputError
from ssd_tune.measure.openai_connection import Connection, HttpFailure

RemotePrompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text and token ids go to /completions as they are. Messages go to /chat/completions."""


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
        self._connection = Connection(url, api_key, timeout)
        self.url, self._count_tokens, self._extra = self._connection.url, count_tokens, dict(extra or {})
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
            names = self._connection.model_names()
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
        with self._connection.stream("/chat/completions" if is_chat else "/completions", body) as events:
            for now, event in events:
                usage = event.get("usage") or usage
                for choice in event.get("choices") or ():
                    if text := _text(choice):
                        pieces.append((now, text))
                    if choice.get("finish_reason"):
                        finished = now
            if finished is None:
                raise self._connection.failure("ended its stream before the answer was finished.")
            return self._reply(sent, pieces, finished, usage)

    def _reply(
        self, sent: float, pieces: list[tuple[float, str]], finished: float, usage: Mapping[str, Any]
    ) -> RemoteReply:
        text = "".join(piece for _, piece in pieces)
        tokens = usage.get("completion_tokens")
        if tokens is None:
            if self._count_tokens is None:
                raise self._connection.failure(
                    "reports no usage in a stream, so its tokens cannot be counted."
                )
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


def _text(choice: Mapping[str, Any]) -> str:
    """Returns a chunk's text, with any reasoning and tool calls: those are decoded too."""
    delta = choice.get("delta") or {}
    thought = delta.get("reasoning_content") or delta.get("reasoning") or ""
    functions = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
    calls = "".join(function.get(key) or "" for function in functions for key in ("name", "arguments"))
    return str(thought + (delta.get("content") or choice.get("text") or "") + calls)
