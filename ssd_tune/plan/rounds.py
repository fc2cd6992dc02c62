"""The time of a round, from the times of the models' passes. The planner and the search both use it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ssd_runtime.policy import Strategy

Figure = Any
"""A number, or an array with one for each of many rounds."""
GROWING_SECONDS = 2e-4
"""An assumed time for the host to read a draft pass and choose the rows of the next."""
_CATCH_UP_ROWS = 16  # of a pass in which the draft reads copied tokens
_TINY = 1e-9
_ROUTING_EXPONENT = 0.75  # measured on Granite: 0.69 to 0.76 within one text, and 0.81 to 0.93 across texts


def independent_rows(rows: Figure) -> Figure:
    """Returns how many rows would touch as many experts if each chose at random. Real rows choose alike."""
    return np.maximum(rows, 1) ** _ROUTING_EXPONENT


class RoundShape(NamedTuple):
    """The work of a round. But for `batch`, each figure is one request's, and a mean if it varies."""

    batch: Figure
    length: Figure
    """The most draft passes for a proposal."""
    branches: Figure
    ready: Figure
    """The share of rounds whose proposal takes no draft pass: SSD's hits, and copies."""
    size: Figure
    """The tokens in a proposal."""
    passes: Figure
    """The draft's, for a proposal that it makes."""
    draft_rows: Figure
    """Summed over those passes."""
    branch_rows: Figure
    """Summed over the passes that draft SSD's branches."""
    is_grown: Figure
    variance: Figure = 0.0
    """Of `size`."""
    copied: Figure = 0.0
    """The share of rounds that lookup proposes."""
    copied_tokens: Figure = 0.0
    """The tokens that such rounds yield, over all rounds. The draft must read them later."""

    @classmethod
    def of(cls, strategy: Strategy, batch: int, ready: float) -> "RoundShape":
        """Returns the shape if no proposal is cut short. Replay gives the true means."""
        length, branches = strategy.lookahead if strategy.uses_draft else 0, strategy.branches
        later = max(0, length - 1)  # the first pass has only the roots
        draft_rows = length - later + later * max(1, strategy.tree_nodes / 2)
        branch_rows = branches + later * strategy.branch_rows
        ready, size = ready if branches else 0.0, strategy.most_drafted
        return cls(batch, length, branches, ready, size, length, draft_rows, branch_rows, strategy.is_grown)

    def passes_for(self, proposals: Figure) -> Figure:
        """Returns about how many passes the deepest of so many proposals takes."""
        unused = np.maximum(0.0, 1 - self.passes / np.maximum(self.length, 1))
        return self.length * (1 - unused ** np.sqrt(proposals))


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
    growing: Figure = GROWING_SECONDS
    """Added to each draft pass of a proposal that confidence shapes."""

    @abstractmethod
    def target_pass(self, rows: Figure) -> Figure: ...

    @abstractmethod
    def draft_pass(self, rows: Figure) -> Figure: ...

    def parts(self, shape: RoundShape) -> RoundParts:
        """Returns the parts of a mean round. Branch work runs to its end, and one miss stalls the batch."""
        verify = self._verify(shape)
        branching, drafted = _any_of(shape.batch, 1 - shape.copied)
        ahead = self._drafting(shape, drafted * shape.branches, drafted * shape.branch_rows)
        branches = (shape.branches > 0) * (self.draft_pass(drafted * (shape.size + 1)) + ahead)
        slowed = self.contention * np.minimum(verify, branches) * branching
        branches = branches - (1 - branching) * np.maximum(0, branches - verify)  # a copy has no branches
        stalled, missed = _any_of(shape.batch, 1 - shape.ready)  # only these rows are drafted again
        drafting = stalled * self._drafting(shape, missed, missed * shape.draft_rows)
        if np.any(behind := shape.batch * shape.copied_tokens):
            drafting = drafting + behind / _CATCH_UP_ROWS * self.draft_pass(_CATCH_UP_ROWS)
        return RoundParts(verify + slowed, branches + slowed, drafting)

    def _verify(self, shape: RoundShape) -> Figure:
        """Returns the mean time of a verify whose rows vary, from a narrow and a wide pass.

        The two have the rows' mean and variance. One pass of the mean rows would be too quick, since the
        first rows of a pass are nearly free.
        """
        mean, variance = shape.batch * shape.size, shape.batch * shape.variance
        if not np.any(variance):
            return self.target_pass(shape.batch + mean)
        below = np.minimum(mean, np.sqrt(variance))
        above = variance / np.maximum(below, _TINY)
        narrow, wide = (self.target_pass(shape.batch + mean + each) for each in (-below, above))
        return narrow + (wide - narrow) * below / np.maximum(below + above, _TINY)

    def _drafting(self, shape: RoundShape, proposals: Figure, rows: Figure) -> Figure:
        passes = shape.passes_for(proposals)
        return passes * (self.draft_pass(rows / np.maximum(passes, _TINY)) + shape.is_grown * self.growing)


def _any_of(batch: Figure, chance: Figure) -> tuple[Figure, Figure]:
    """Returns the chance that some request of a batch does a thing, and how many then do on average."""
    some = 1 - (1 - chance) ** batch
    return some, batch * chance / np.maximum(some, _TINY)
