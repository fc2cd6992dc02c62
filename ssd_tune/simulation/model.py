"""The server that is simulated, and what its caller must say about times and tokens."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import Capacity


class Work(NamedTuple):
    """One step: proposals for those that speculate, then one pass of the target over all the rows."""

    strategy: Strategy
    batch: int
    """Requests that decode a round. It is 0 in a step that only reads prompts."""
    speculating: int
    """Those of them that get a proposal. The rest have one row, as while the draft catches up."""
    context: int
    """The sum of their lengths."""
    chunks: tuple[tuple[int, int], ...] = ()
    """The start and end of each prompt's share of the pass."""
    first_tokens: int = 0
    """Prompts that end in this pass. The head runs on one row of each, and on no other row of a prompt."""

    @property
    def prefill_tokens(self) -> int:
        return sum(end - start for start, end in self.chunks)


class Costs(Protocol):
    def step_seconds(self, work: Work) -> float:
        """Returns the time of a step, without the draft's prefill."""

    def draft_prefill_seconds(self, start: int, end: int) -> float:
        """Returns the time of the draft's pass over these positions of one request."""

    def round_tokens(self, strategy: Strategy, request: int) -> float:
        """Returns the mean tokens, at least 1, of a round with a proposal for the request at this index."""


@dataclass(frozen=True)
class Server:
    capacity: Capacity
    policy: Policy
    costs: Costs
    draft_worker: bool = False
    """Whether the draft has a device of its own, and so reads prompts while the target does."""
    prefix_cache: bool = True
