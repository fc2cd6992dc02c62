"""How one request is sampled and when it ends. Names and meanings are vLLM's."""

from collections.abc import Sequence
from dataclasses import dataclass

from ssd_runtime.errors import InputError
from ssd_runtime.validation import check_number

MAX_LOGPROBS = 20


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = 16
    """None runs to the end of the context."""
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    """0 or -1 keeps every token."""
    min_p: float = 0.0
    seed: int | None = None
    """None or -1 draws a new seed for each request."""
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    """How many alternatives to report beside each token, from the target's unprocessed distribution."""
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_number("max_tokens", self.max_tokens, 1, whole=True)
        check_number("min_tokens", self.min_tokens, 0, min(self.max_tokens or 2**30, 2**30), whole=True)
        check_number("temperature", self.temperature, 0, 1000)
        check_number("top_p", self.top_p, 0, 1, above=True)
        check_number("top_k", self.top_k, -1, whole=True)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        if self.seed is not None:
            check_number("seed", self.seed, -(2**63), 2**64 - 1, whole=True)
        if self.seed == -1:
            object.__setattr__(self, "seed", None)
        if self.logprobs is not None:
            check_number("logprobs", self.logprobs, 0, MAX_LOGPROBS, whole=True)
        if self.ignore_eos not in (True, False):
            raise InputError(f"ignore_eos must be True or False, not {self.ignore_eos!r}.", "ignore_eos")
        if not isinstance(self.stop_token_ids, Sequence | None):
            raise InputError("stop_token_ids must be a list of token ids.", "stop_token_ids")
        for token in self.stop_token_ids or ():
            check_number("stop_token_ids", token, 0, 2**31 - 1, whole=True)
        is_sequence = isinstance(self.stop, Sequence | None)
        if not is_sequence or not all(isinstance(text, str) and text for text in self.stop_strings):
            raise InputError("stop must be a non-empty string or a list of them.", "stop")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
