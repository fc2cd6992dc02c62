"""The interface between the decode loop and a way of drafting tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_runtime.outputs import DraftState
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.requests.request import Request
from ssd_runtime.spec import Tiles
from ssd_runtime.timeline import Span


@dataclass(frozen=True, slots=True)
class Proposal:
    tokens: Sequence[int]
    """From none up to the strategy's `lookahead`."""
    hit: bool | None = None
    """Whether SSD's speculation cache held the tokens. None if it was not asked."""
    q: Tensor | None = None
    """[len(tokens), vocabulary]: what the tokens were drawn from, valid until the next `propose`.

    Without it, a token is accepted when the target's own sample equals it. For a proposal that was not
    random, that is the rejection rule with q = 1.
    """

    def count_accepted(self, chosen: Sequence[int]) -> int:
        """Counts the leading tokens that the target chose too. The target's next is the bonus."""
        differing = (depth for depth, token in enumerate(self.tokens) if token != chosen[depth])
        return next(differing, len(self.tokens))


class ProposerStatus(NamedTuple):
    state: DraftState = "none"
    restarts: int = 0
    pid: int | None = None


class Proposer:
    """Proposes tokens for the target to verify, and owns all the state that this takes.

    This base class proposes nothing, which is plain decoding. A subclass overrides `propose` and the other
    methods that it needs, and `registry.py` chooses it. Only the engine's thread calls it.
    """

    # A request's life

    def prefill(self, request: Request, end: int, strategy: Strategy) -> None:
        """Prepares for the request's tokens from `request.computed` to `end`, before the target runs them."""

    def propose(self, batch: Sequence[Request], strategy: Strategy) -> Mapping[Request, Proposal]:
        """Returns this round's proposals. A request that is left out decodes plainly.

        Each request has KV pages, and room in the context, for `strategy.lookahead` more tokens.
        """
        return {}

    def commit(self, request: Request, strategy: Strategy, proposed: int, accepted: int) -> None:
        """Takes note of a round's result, once the accepted tokens and the bonus are in `request.tokens`."""

    def release(self, request: Request) -> None:
        """Forgets a request that has lost its pages. If it was preempted, it is prefilled again later."""

    # The engine's life

    def load(self, backend: Backend) -> None:
        """Finishes loading, after the target has loaded onto `backend`."""

    def configure(self, policy: Policy, tiles: Tiles) -> None:
        """Prepares for another policy or other tiles, or sets a worker to it. The engine is idle."""

    def await_configured(self) -> None:
        """Waits for what `configure` started, after the target has been configured."""

    def poll(self) -> None:
        """Checks on worker processes, without waiting. Called before each step of the loop."""

    def record(self, on: bool) -> list[Span]:
        """Starts or stops the timeline of worker processes, and returns the spans that they held."""
        return []

    def status(self) -> ProposerStatus:
        return ProposerStatus()

    def close(self) -> None:
        """Stops worker processes."""
