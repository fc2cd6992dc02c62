"""One request's answer in OpenAI's shapes, whole or as the chunks of a stream.

Logprobs are iterators, not lists, so that a long answer is built while it is sent.
"""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ssd_runtime.checkpoint.tokenizer import TextStream, Tokenizer
from ssd_runtime.outputs import Delta, Output, TokenLogprobs
from ssd_tune.serve.bodies import Body

Json = dict[str, Any]
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@dataclass(frozen=True)
class ServedModel:
    name: str
    fingerprint: str | None
    tokenizer: Tokenizer

    def token_text(self, token: int) -> str:
        """Returns a token's text. A partial character is given as bytes, so no two tokens look alike."""
        data = self.tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Reply(ABC):
    """Builds the JSON of one request's answer. Choice i answers prompt i // n."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: ServedModel, body: Body, prompt_tokens: int) -> None:
        self._model, self._body, self._prompt_tokens = model, body, prompt_tokens
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": model.fingerprint,
        }
        self._started: set[int] = set()
        self._completion_tokens = self._cached_tokens = 0

    def whole(self, outputs: Sequence[Output]) -> Json:
        choices = []
        for index, output in enumerate(outputs):
            delta = Delta(output.text, output.token_ids, output.logprobs, output)
            choices.append(self._choice(index, delta, streamed=False))
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def chunk(self, index: int, delta: Delta) -> Json:
        chunk = self._head | {"object": self.chunk_object, "choices": [self._choice(index, delta, True)]}
        options = self._body.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], "usage": self._usage()}

    def _choice(self, index: int, delta: Delta, streamed: bool) -> Json:
        first = index not in self._started
        self._started.add(index)
        self._completion_tokens += len(delta.token_ids)
        if delta.output and index % self._body.n == 0:  # a prompt counts once, whatever n is
            self._cached_tokens += delta.output.stats.cached_tokens
        logprobs = None if self._body.alternatives is None else self._logprobs(index, delta.logprobs or [])
        return {
            "index": index,
            **self._text(index, delta.text, first, streamed),
            "logprobs": logprobs,
            "finish_reason": delta.output.finish_reason if delta.output else None,
        }

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    @abstractmethod
    def _text(self, index: int, text: str, first: bool, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, tokens: Sequence[TokenLogprobs]) -> Json: ...


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: ServedModel, body: Body, prompt_tokens: int, echoes: Sequence[str]) -> None:
        super().__init__(model, body, prompt_tokens)
        self._echoes = echoes
        self._offsets: dict[int, int] = defaultdict(int)
        self._texts: dict[int, TextStream] = defaultdict(model.tokenizer.stream)

    def _text(self, index: int, text: str, first: bool, streamed: bool) -> Json:
        return {"text": self._echoes[index // self._body.n] + text if first else text}

    def _logprobs(self, index: int, tokens: Sequence[TokenLogprobs]) -> Json:
        return {
            "tokens": (self._model.token_text(token.token_id) for token in tokens),
            "token_logprobs": (max(_LOWEST_LOGPROB, token.logprob) for token in tokens),
            "top_logprobs": map(self._alternatives, tokens),
            "text_offset": self._text_offsets(index, tokens),
        }

    def _alternatives(self, token: TokenLogprobs) -> Json:
        top = (*token.top, (token.token_id, token.logprob))
        return {self._model.token_text(other): max(_LOWEST_LOGPROB, logprob) for other, logprob in top}

    def _text_offsets(self, index: int, tokens: Sequence[TokenLogprobs]) -> Iterator[int]:
        for token in tokens:
            added = len(self._texts[index].push(token.token_id))
            own = min(added, len(self._model.tokenizer.token_bytes(token.token_id).decode(errors="ignore")))
            # The rest of what it added is earlier tokens' bytes, completed or now known to be broken.
            yield self._offsets[index] + (added - own if own else 0)
            self._offsets[index] += added


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _text(self, index: int, text: str, first: bool, streamed: bool) -> Json:
        if not streamed:
            return {"message": {"role": "assistant", "content": text, "refusal": None}}
        # The role comes with the first token: a chunk ahead of it would understate the time to first token.
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}

    def _logprobs(self, index: int, tokens: Sequence[TokenLogprobs]) -> Json:
        content = (
            self._entry(token.token_id, token.logprob)
            | {"top_logprobs": [self._entry(*top) for top in token.top]}
            for token in tokens
        )
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._model.token_text(token),
            "bytes": list(self._model.tokenizer.token_bytes(token)),
            "logprob": max(_LOWEST_LOGPROB, logprob),
        }
