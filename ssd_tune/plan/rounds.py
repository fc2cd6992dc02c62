"""The time of a round, from the times of the models' passes. The planner and the search both use it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ssd_runtime.policy import Strategy

Figure = Any
"""A number, or an array with one for each of many rounds."""


class RoundShape(NamedTuple):
    batch: Figure
    length: Figure
    branches: Figure
    ready: Figure
    """The share of a request's rounds whose proposal takes no draft pass: SSD's hit rate, and 0 in SD."""

    @classmethod
    def of(cls, strategy: Strategy, batch: int, ready: float) -> "RoundShape":
        return cls(batch, strategy.lookahead, strategy.branches, ready if strategy.branches else 0.0)


@dataclass(frozen=True)
class RoundParts:
    verify: Figure
    branches: Figure
    """SSD's work beside the verify."""
    drafting: Figure
    """The mean wait for a proposal that was not ready."""

    @property
    def seconds(self) -> Figure:
        return np.maximum(self.verify, self.branches) + self.drafting


class RoundModel(ABC):
    contention: Figure
    """By what share both passes slow down while they overlap."""

    @abstractmethod
    def target_pass(self, rows: Figure) -> Figure: ...

    @abstractmethod
    def draft_pass(self, rows: Figure) -> Figure: ...

    def parts(self, shape: RoundShape) -> RoundParts:
        """Returns the parts of a mean round. Branch work runs to its end, and one miss stalls the batch."""
        batch, length, budget, ready = shape
        verify = self.target_pass(batch * (length + 1))
        branches = (budget > 0) * (
            self.draft_pass(batch * (length + 1)) + length * self.draft_pass(batch * budget)
        )
        slowed, stalled = self.contention * np.minimum(verify, branches), 1 - ready**batch
        missed = batch * (1 - ready) / np.maximum(stalled, 1e-9)  # only these rows are drafted again
        return RoundParts(verify + slowed, branches + slowed, stalled * length * self.draft_pass(missed))
