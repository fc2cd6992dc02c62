"""A request's output as it grows: where it ends, and how much of its text is safe to show."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ssd_runtime.outputs import Delta, FinishReason, Output, Round, Stats, TokenLogprobs
from ssd_runtime.sampling_params import SamplingParams

if TYPE_CHECKING:  # the draft worker imports this module, and needs no tokenizer
    from ssd_runtime.checkpoint.tokenizer import TextStream


class OutputProcessor:
    def __init__(
        self, params: SamplingParams, max_tokens: int, end_tokens: Collection[int], stream: TextStream | None
    ) -> None:
        self.alternatives = params.logprobs
        self.finish_reason: FinishReason | None = None
        self.first_token_time: float | None = None
        self.rounds: list[Round] = []
        self._min_tokens, self._max_tokens, self._end_tokens = params.min_tokens, max_tokens, end_tokens
        self._stops, self._stream = params.stop_strings, stream
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprobs] = []
        self._pieces: list[str] = []
        self._held = ""  # text that may be the start of a stop string
        self._tokens_shown = self._pieces_shown = 0

    def push(self, token: int, logprobs: TokenLogprobs | None = None) -> None:
        self._tokens.append(token)
        if logprobs is not None:
            self._logprobs.append(logprobs)
        if token in self._end_tokens:
            self.finish("stop")
            return
        if self._stream is not None:
            self._add_text(self._stream.push(token))
        if len(self._tokens) == self._max_tokens:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        if self.finish_reason is None and self._stream is not None:
            self._add_text(self._stream.flush())
        if self.finish_reason is None:
            self._pieces.append(self._held)
            self.finish_reason = reason

    def take_delta(self, output: Output | None = None) -> Delta:
        text, first = "".join(self._pieces[self._pieces_shown :]), self._tokens_shown
        self._tokens_shown, self._pieces_shown = len(self._tokens), len(self._pieces)
        logprobs = None if self.alternatives is None else self._logprobs[first:]
        return Delta(text, self._tokens[first:], logprobs, output)

    def result(
        self, tokens: list[int], arrival: float, cached_tokens: int, preemptions: int
    ) -> Output | None:
        """Returns the whole output, or None until it has ended. `tokens` is the prompt and the output."""
        if self.finish_reason is None:
            return None
        return Output(
            text="".join(self._pieces),
            token_ids=self._tokens,
            finish_reason=self.finish_reason,
            prompt_token_ids=tokens[: len(tokens) - len(self._tokens)],
            stats=Stats(arrival, self.first_token_time, tuple(self.rounds), cached_tokens, preemptions),
            logprobs=None if self.alternatives is None else self._logprobs,
        )

    def _add_text(self, piece: str) -> None:
        text = self._held + piece
        if len(self._tokens) > self._min_tokens:
            # Only a match that ends in the new piece counts: earlier ones came before min_tokens.
            found = [text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops]
            if matches := [start for start in found if start >= 0]:
                self._pieces.append(text[: min(matches)])
                self.finish_reason = "stop"
                return
        safe = min((_possible_start(text, stop) for stop in self._stops), default=len(text))
        self._pieces.append(text[:safe])
        self._held = text[safe:]


def token_logprobs(logits: NDArray[np.float32], token: int, alternatives: int) -> TokenLogprobs:
    """Returns a token's log-probabilities, computed on the host so that other requests pay nothing."""
    shifted = logits.astype(np.float64) - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    count = min(alternatives, len(logits))
    best = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
    top = sorted(((each, float(logprobs[each])) for each in best), key=lambda pair: (-pair[1], pair[0]))
    return TokenLogprobs(token, float(logprobs[token]), tuple(top))


def _possible_start(text: str, stop: str) -> int:
    """Returns where an unfinished `stop` may have begun, or the end of the text."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
