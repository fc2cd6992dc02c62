"""The time of a round, from the times of the models' passes. The planner and the search both use it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ssd_runtime.policy import Strategy


@dataclass(frozen=True)
class RoundParts:
    verify: float
    drafting: float
    """The K passes that SD runs before each verify, and SSD after a miss."""
    branches: float
    """SSD's work beside the verify."""


class RoundModel(ABC):
    contention: float
    """By what share both passes slow down while they overlap."""

    @abstractmethod
    def target_pass(self, rows: float) -> float: ...

    @abstractmethod
    def draft_pass(self, rows: float) -> float: ...

    def parts(self, strategy: Strategy, batch: int) -> RoundParts:
        length, budget = strategy.lookahead, strategy.branches
        verify, drafting = self.target_pass(batch * (length + 1)), length * self.draft_pass(batch)
        if not budget:
            return RoundParts(verify, drafting, 0.0)
        branches = self.draft_pass(batch * (length + 1)) + length * self.draft_pass(batch * budget)
        slowed = self.contention * min(verify, branches)
        return RoundParts(verify + slowed, drafting, branches + slowed)

    def round_seconds(self, strategy: Strategy, batch: int, hit_rate: float) -> float:
        """Returns the mean time of a round. Branch work runs to its end, and one miss stalls the batch."""
        parts = self.parts(strategy, batch)
        if strategy.mode != "ssd":
            return parts.verify + parts.drafting
        stalled, redraft = 1 - hit_rate**batch, 0.0
        if stalled and strategy.fallback == "draft":  # only the rows that missed are drafted again
            redraft = stalled * strategy.draft_length * self.draft_pass(batch * (1 - hit_rate) / stalled)
        return max(parts.verify, parts.branches) + redraft
