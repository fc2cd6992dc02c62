"""How the draft picks its tokens, in a chain or on a branch."""

from collections.abc import Hashable

from torch import Tensor

from ssd_kernels.operands import BatchLayout
from ssd_runtime.models.forward import Model
from ssd_runtime.policy import Strategy


def sampling_key(strategy: Strategy) -> Hashable:
    """Returns a key that is equal for strategies which draft a chain alike."""
    damped = strategy.acceptance == "rejection" and strategy.saguaro_c < 1
    return strategy.draft_length, strategy.acceptance, damped and (strategy.saguaro_c, strategy.saguaro_top)


class DraftSampler:
    """Samples for a step of `rows` rows. Under `rejection`, `q` keeps what each token was drawn from."""

    def __init__(self, model: Model, strategy: Strategy, rows: int, q: Tensor) -> None:
        self._model, self._strategy = model, strategy
        length, rejects = strategy.draft_length, strategy.acceptance == "rejection"
        self._q = q[: length * rows].view(length, rows, model.vocabulary) if rejects else None

    def sample(self, states: Tensor, layout: BatchLayout, settings: Tensor, tokens: Tensor) -> None:
        """Picks the token that each row drafts at depth `layout.offset`."""
        model, ops, strategy = self._model, self._model.backend, self._strategy
        scores = model.scores(model.logits(states), layout, settings)
        if self._q is not None:
            if strategy.saguaro_c < 1:
                ops.damp_top(scores, layout, settings, strategy.saguaro_top, strategy.saguaro_c)
            ops.softmax(scores, self._q[layout.offset])
        ops.sample(scores, layout, settings, tokens, private=self._q is not None)

    def q(self, row: int) -> Tensor | None:
        return None if self._q is None else self._q[:, row]
