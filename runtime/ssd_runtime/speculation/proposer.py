"""What the engine asks of a draft, and what it gets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import Tiles
from ssd_runtime.steps.segment import Segment

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class Query:
    request: int
    segment: Segment
    """The one or two tokens that the draft has not read. The last is the previous round's bonus."""
    accepted: int | None = None
    """With the bonus, the outcome of the previous round, if the draft prepared for it."""
    wants_q: bool = False
    ngram: Sequence[int] = ()
    """The `ngram` fallback's proposal, made ahead by the engine, which holds the text."""


@dataclass(frozen=True, slots=True)
class Proposal:
    tokens: Sequence[int]
    hit: bool | None = None
    q: Tensor | None = None
    """[K, vocabulary]: what the tokens were drawn from, valid until the draft's next step.

    Without it, a token is accepted when the target's own sample equals it. For a proposal that was not
    random, that is the rejection rule with q = 1.
    """


class Draft(Protocol):
    """A draft in this process or in a worker."""

    @property
    def ready(self) -> bool: ...

    @property
    def restarts(self) -> int:
        """Its KV is empty again whenever this changes."""

    def poll(self) -> None:
        """Notice a death or a finished restart, without waiting."""

    def configure(self, policy: Policy, tiles: Tiles) -> None: ...

    def prefill(self, segment: Segment) -> None:
        """Write the segment's KV. It may return before that is done."""

    def propose(self, queries: Sequence[Query], strategy: Strategy) -> Sequence[Proposal] | None:
        """None if the draft failed."""

    def close(self) -> None: ...
