"""What a simulation gives back. The figures have vLLM's definitions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Served(NamedTuple):
    arrival: float
    first_token: float
    end: float
    tokens: int
    cached_tokens: int = 0
    preemptions: int = 0
    longest_gap: float = 0.0
    """The longest wait for more tokens after the first."""

    @property
    def ttft(self) -> float:
        return self.first_token - self.arrival

    @property
    def tpot(self) -> float | None:
        """The time per token after the first. None if there is no other."""
        return (self.end - self.first_token) / (self.tokens - 1) if self.tokens > 1 else None


@dataclass(frozen=True)
class Run:
    requests: Sequence[Served]
    """In the order in which they were given."""
    steps: int = 0

    @property
    def seconds(self) -> float:
        """The time from the first arrival to the last token."""
        return max(each.end for each in self.requests) - min(each.arrival for each in self.requests)

    @property
    def requests_per_second(self) -> float:
        return len(self.requests) / self.seconds

    @property
    def tokens_per_second(self) -> float:
        """Tokens of output, with the time of prompts and of idling counted."""
        return sum(each.tokens for each in self.requests) / self.seconds

    def ttft(self, percentile: float = 50) -> float:
        return float(np.percentile([each.ttft for each in self.requests], percentile))

    def tpot(self, percentile: float = 50) -> float:
        """Returns 0 if every answer has one token."""
        times = [time for each in self.requests if (time := each.tpot) is not None]
        return float(np.percentile(times or [0.0], percentile))
