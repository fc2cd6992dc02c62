"""What the engine gives back."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "cancelled"]
DraftState = Literal["none", "ready", "restarting"]


@dataclass(frozen=True)
class Round:
    """One target pass after the prompt's, cut where the output ends."""

    time: float  # time.perf_counter() when its tokens were known
    tokens: int
    drafted: int
    accepted: int
    hit: bool | None  # None if the speculation cache was not asked
    rejected: bool | None = None  # whether tokens were proposed after the last accepted one
    copied: bool = False  # whether lookup made the proposal
    prefill_tokens: int = 0  # tokens of prompts that the target read in the same pass
    draft_prefill_tokens: int = 0  # those that the round waited for the draft to read

    def __post_init__(self) -> None:
        if self.rejected is None:  # as in a chain
            object.__setattr__(self, "rejected", self.accepted < self.drafted)

    @property
    def has_prefill(self) -> bool:
        """Whether the round's time includes reading prompts, and so is not that of decoding alone."""
        return bool(self.prefill_tokens or self.draft_prefill_tokens)


@dataclass(frozen=True)
class Stats:
    """One request's timings and counts. Its first token comes from the prefill, so it is in no round."""

    arrival: float  # time.perf_counter()
    first_token_time: float | None
    history: tuple[Round, ...]
    cached_tokens: int = 0  # prompt tokens that the prefix cache held
    preemptions: int = 0

    @property
    def rounds(self) -> int:
        return len(self.history)

    @property
    def drafted(self) -> int:
        return sum(each.drafted for each in self.history)

    @property
    def accepted(self) -> int:
        return sum(each.accepted for each in self.history)

    @property
    def cache_lookups(self) -> int:
        return sum(each.hit is not None for each in self.history)

    @property
    def cache_hits(self) -> int:
        return sum(each.hit is True for each in self.history)

    @property
    def decode_tokens(self) -> int:
        return sum(each.tokens for each in self.history)

    @property
    def decode_seconds(self) -> float:
        """The time from the first token to the last."""
        return self.history[-1].time - self.first_token_time if self.history and self.first_token_time else 0

    @property
    def time_to_first_token(self) -> float | None:
        return None if self.first_token_time is None else self.first_token_time - self.arrival


@dataclass(frozen=True)
class TokenLogprobs:
    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # (token id, logprob), likeliest first


@dataclass(frozen=True)
class Output:
    """A request's result. `token_ids` ends with the stopping token. `text` has no end token or stop text."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_token_ids: list[int]
    stats: Stats
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # the first token has none


@dataclass(frozen=True)
class Delta:
    """What a request gained since its previous delta. The last one carries the whole output."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None = None
    output: Output | None = None
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # in the first delta


@dataclass(frozen=True)
class Status:
    """A snapshot of the engine. Counters run from its start."""

    failure: str | None  # why the engine has stopped, if it has
    draft: DraftState
    draft_restarts: int
    waiting: int
    running: int
    pages: int
    free_pages: int  # includes pages that only the prefix cache holds
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    steps: int  # decode passes of the target
    rounds: int  # the sum of their batch sizes
    drafted: int
    accepted: int
    cache_lookups: int
    cache_hits: int
    preemptions: int
    drift: str | None  # why it is time to retune, if it is
