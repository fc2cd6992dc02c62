"""How the draft picks its tokens, in a chain or on a branch."""

import torch
from torch import Tensor

from ssd_kernels.operands import BatchLayout
from ssd_runtime.models.forward import Model
from ssd_runtime.policy import Strategy


class DraftSampler:
    """Samples for steps of up to `rows` rows. Under `rejection` it keeps what each token was drawn from."""

    def __init__(self, model: Model, strategy: Strategy, rows: int) -> None:
        self._model, self._strategy = model, strategy
        size = (strategy.draft_length, rows, model.vocabulary)
        self._q = model.backend.zeros(size, torch.float32) if strategy.acceptance == "rejection" else None

    def sample(self, states: Tensor, layout: BatchLayout, settings: Tensor, tokens: Tensor) -> None:
        """Picks the token that each row drafts at depth `layout.offset`."""
        model, ops, strategy = self._model, self._model.backend, self._strategy
        scores = model.scores(model.logits(states), layout, settings)
        if self._q is not None:
            if strategy.saguaro_c < 1:
                ops.damp_top(scores, layout, settings, strategy.saguaro_top, strategy.saguaro_c)
            ops.softmax(scores, self._q[layout.offset, : len(scores)])
        ops.sample(scores, layout, settings, tokens, private=self._q is not None)

    def q(self, row: int) -> Tensor | None:
        return None if self._q is None else self._q[:, row]
