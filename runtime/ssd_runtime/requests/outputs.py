"""A request's output as it grows: where it ends, and how much of its text is safe to show."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ssd_runtime.outputs import Delta, FinishReason, Output, Round, Stats, TokenLogprobs
from ssd_runtime.requests.stop_strings import StopSearch
from ssd_runtime.sampling_params import SamplingParams

if TYPE_CHECKING:  # the draft worker imports this module, and needs no tokenizer
    from ssd_runtime.checkpoint.tokenizer import TextStream


class OutputProcessor:
    def __init__(
        self, params: SamplingParams, max_tokens: int, end_tokens: Collection[int], stream: TextStream | None
    ) -> None:
        self.alternatives = params.logprobs
        self.prompt_alternatives = params.prompt_logprobs
        self.prompt_logprobs: list[TokenLogprobs | None] | None = None
        if params.prompt_logprobs is not None:
            self.prompt_logprobs = [None]
        self.finish_reason: FinishReason | None = None
        self.first_token_time: float | None = None
        self.rounds: list[Round] = []
        self._min_tokens, self.max_tokens, self._end_tokens = params.min_tokens, max_tokens, end_tokens
        self._stream = stream
        self._special_tokens = stream.tokenizer.special_tokens if stream and params.stop_strings else {}
        names = self._special_tokens.values()
        # Only stops that name a special token see such tokens. To the others they are absent, as in the text.
        self._in_text = StopSearch(params.stop_strings)
        self._with_special = StopSearch([s for s in params.stop_strings if any(name in s for name in names)])
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprobs] = []
        self._pieces: list[str] = []
        self._held = ""  # text that may be the start of a stop string
        self._tokens_shown = self._pieces_shown = 0

    @property
    def length(self) -> int:
        return len(self._tokens)

    def push(self, token: int, logprobs: TokenLogprobs | None = None) -> None:
        self._tokens.append(token)
        if logprobs is not None:
            self._logprobs.append(logprobs)
        if token in self._special_tokens:
            self._add_special(self._special_tokens[token])
        if token in self._end_tokens:
            self.finish("stop")
            return
        if self.finish_reason is None and self._stream is not None:
            self._add_text(self._stream.push(token))
        if len(self._tokens) == self.max_tokens:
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
        return Delta(text, self._tokens[first:], logprobs, output, None if first else self.prompt_logprobs)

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
            prompt_logprobs=self.prompt_logprobs,
        )

    def _add_text(self, piece: str) -> None:
        self._held += piece
        may_stop = len(self._tokens) > self._min_tokens
        matches = [search.add(piece, may_stop) for search in (self._in_text, self._with_special)]
        if lengths := [length for length in matches if length is not None]:
            self._release(keep=max(lengths))
            self.finish_reason = "stop"
        else:
            self._release(keep=max(self._in_text.pending, self._with_special.pending))

    def _add_special(self, name: str) -> None:
        length = self._with_special.add(name, len(self._tokens) > self._min_tokens, visible=False)
        if length == 0:  # the stop takes no text, so an unfinished character before it is still shown
            self.finish("stop")
        elif length is not None:
            self._release(keep=length)
            self.finish_reason = "stop"

    def _release(self, keep: int) -> None:
        """Moves the held text to the output, but for its last `keep` characters."""
        safe = len(self._held) - keep
        self._pieces.append(self._held[:safe])
        self._held = self._held[safe:]


def token_logprobs(logits: NDArray[np.float32], token: int, alternatives: int) -> TokenLogprobs:
    """Returns a token's log-probabilities, computed on the host so that other requests pay nothing."""
    shifted = logits.astype(np.float64) - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    count = min(alternatives, len(logits))
    best = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
    top = sorted(((each, float(logprobs[each])) for each in best), key=lambda pair: (-pair[1], pair[0]))
    return TokenLogprobs(token, float(logprobs[token]), tuple(top))
