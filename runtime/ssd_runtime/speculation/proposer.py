"""The interface between the decode loop and a way of drafting tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ssd_kernels.backend import Backend
from ssd_runtime.outputs import DraftState
from ssd_runtime.policy import Strategy
from ssd_runtime.requests.request import Request
from ssd_runtime.spec import EngineSpec
from ssd_runtime.steps.copying import Rows
from ssd_runtime.timeline import Span


@dataclass(frozen=True, slots=True)
class Proposal:
    """A tree of tokens. Node 0 is its root, the request's last token, and node n is `tokens[n - 1]`."""

    tokens: Sequence[int]
    """From none up to the strategy's `most_drafted`, and no deeper than its `lookahead`."""
    hit: bool | None = None
    """Whether SSD's speculation cache held the tokens. None if it was not asked."""
    q: Rows | None = None
    """[rows, vocabulary]: what a chain's leading tokens were drawn from, valid until the next `propose`.

    Without it, a token is accepted when the target's own sample equals it. For a proposal that was not
    random, that is the rejection rule with q = 1.
    """
    tree: Sequence[int] = ()
    """Each token's parent, which comes before it. A chain needs none."""
    copied: bool = False

    @property
    def parents(self) -> Sequence[int]:
        return self.tree or range(len(self.tokens))

    def accepted_path(self, chosen: Sequence[int]) -> list[int]:
        """Follows, from the root, the child that the target chose too. Its choice at the end is the bonus."""
        path = [0]
        for node, (token, parent) in enumerate(zip(self.tokens, self.parents, strict=True), 1):
            if parent == path[-1] and token == chosen[parent]:
                path.append(node)
        return path

    def goes_on_after(self, node: int) -> bool:
        return node in self.parents


NOTHING = Proposal(())


class ProposerStatus(NamedTuple):
    state: DraftState = "none"
    restarts: int = 0
    pid: int | None = None
    prefill_tokens: int = 0
    """The tokens of prompts that the engine has waited for the draft to read, since it loaded."""


class Proposer:
    """Proposes tokens for the target to verify, and owns all the state that this takes.

    This base class proposes nothing, which is plain decoding. A subclass overrides `propose` and the other
    methods that it needs, and `registry.py` chooses it. Only the engine's thread calls it.
    """

    # A request's life

    def prefill(self, request: Request, end: int, strategy: Strategy) -> None:
        """Prepares for the request's tokens from `request.computed` to `end`, before the target runs them."""

    def propose(self, batch: Sequence[Request], strategy: Strategy) -> dict[Request, Proposal]:
        """Returns this round's proposals. A request that is left out decodes plainly.

        Each request has KV pages, and room in the context, for `strategy.lookahead` more tokens.
        """
        return {}

    def commit(self, request: Request, strategy: Strategy, proposal: Proposal, path: Sequence[int]) -> None:
        """Takes note of the nodes that a round accepted, once they and the bonus are in `request.tokens`."""

    def release(self, request: Request) -> None:
        """Forgets a request that has lost its pages. If it was preempted, it is prefilled again later."""

    # The engine's life

    def load(self, backend: Backend) -> None:
        """Finishes loading, after the target has loaded onto `backend`."""

    def configure(self, spec: EngineSpec) -> None:
        """Prepares for the spec's policy, tiles and budget, or sets a worker to it. The engine is idle."""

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


class WrappingProposer(Proposer):
    """A proposer in front of another, which gets every call that a subclass does not override."""

    def __init__(self, inner: Proposer) -> None:
        self._inner = inner

    def prefill(self, request: Request, end: int, strategy: Strategy) -> None:
        self._inner.prefill(request, end, strategy)

    def release(self, request: Request) -> None:
        self._inner.release(request)

    def load(self, backend: Backend) -> None:
        self._inner.load(backend)

    def configure(self, spec: EngineSpec) -> None:
        self._inner.configure(spec)

    def await_configured(self) -> None:
        self._inner.await_configured()

    def poll(self) -> None:
        self._inner.poll()

    def record(self, on: bool) -> list[Span]:
        return self._inner.record(on)

    def status(self) -> ProposerStatus:
        return self._inner.status()

    def close(self) -> None:
        self._inner.close()
