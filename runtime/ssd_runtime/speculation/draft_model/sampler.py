"""How the draft picks its tokens, in a chain or on a branch."""

from collections.abc import Hashable

from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.operands import BatchLayout
from ssd_runtime.models.forward import Model
from ssd_runtime.policy import Strategy


def damping(strategy: Strategy) -> tuple[int, float] | None:
    """Returns how many of the top tokens Saguaro sampling damps, and by what factor."""
    damped = strategy.acceptance == "rejection" and strategy.saguaro_c < 1
    return (strategy.saguaro_top, strategy.saguaro_c) if damped else None


def sampling_key(strategy: Strategy) -> Hashable:
    """Returns a key that is equal for strategies which draft a chain alike."""
    return strategy.draft_length, strategy.acceptance, damping(strategy)


def draw_privately(
    ops: Backend, strategy: Strategy, scores: Tensor, layout: BatchLayout, settings: Tensor, q: Tensor,
    tokens: Tensor,
) -> None:  # fmt: skip
    """Draws each row's token for `rejection`, and writes to `q` what it was drawn from."""
    if damped := damping(strategy):
        ops.damp_top(scores, layout, settings, *damped)
    ops.softmax(scores, q)
    ops.sample(scores, layout, settings, tokens, private=True)


class DraftSampler:
    """Samples for a step of `rows` rows. Under `rejection`, `q` keeps what each token was drawn from."""

    def __init__(self, model: Model, strategy: Strategy, rows: int, q: Tensor) -> None:
        self._model, self._strategy = model, strategy
        length, rejects = strategy.draft_length, strategy.acceptance == "rejection"
        self._q = q[: length * rows].view(length, rows, model.vocabulary) if rejects else None

    def sample(self, states: Tensor, layout: BatchLayout, settings: Tensor, tokens: Tensor) -> None:
        """Picks the token that each row drafts at depth `layout.offset`."""
        model, ops = self._model, self._model.backend
        scores = model.scores(model.logits(states), layout, settings)
        if self._q is None:
            ops.sample(scores, layout, settings, tokens)
        else:
            draw_privately(ops, self._strategy, scores, layout, settings, self._q[layout.offset], tokens)

    def q(self, row: int) -> Tensor | None:
        return None if self._q is None else self._q[:, row]
