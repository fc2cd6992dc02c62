"""One pass of the draft that ranks the tokens after each row. Proposals of varying size grow by these."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ssd_runtime.policy import Strategy
from ssd_runtime.speculation.draft_model.resources import DraftResources
from ssd_runtime.speculation.draft_model.sampler import damping, draw_privately
from ssd_runtime.speculation.forest import Integers, costs_of
from ssd_runtime.steps.inputs import StepInputs
from ssd_runtime.steps.segment import Segment
from ssd_runtime.steps.sizes import bucket, buckets


class Ranking(NamedTuple):
    """What a pass gives for each row."""

    choices: int
    """How many of the likeliest tokens."""
    coupled: bool
    """Whether they are ranked under the noise that the target will use."""
    draws: bool = False
    """Whether the one token is then replaced by a draw, for `rejection`. The cost stays the likeliest's."""


class Ranked(NamedTuple):
    tokens: NDArray[np.int32]
    costs: Integers
    q: Tensor
    """[step's rows, vocabulary] if tokens were drawn, valid until the next pass."""
    rows: list[int]
    """The step's row for each of the segments' tokens."""


class RankingStep:
    def __init__(
        self, shared: DraftResources, strategy: Strategy, ranking: Ranking, shape: tuple[int, int, int]
    ) -> None:
        self._model, self._strategy, self._ranking = shared.model, strategy, ranking
        ops = shared.model.backend
        self.inputs = StepInputs(ops, shared.capacity, *shape, trees=True)
        rows = self.inputs.rows
        self.q = shared.pass_q[: rows if ranking.draws else 0]
        self._result = ops.zeros((2, rows + -rows % 4, ranking.choices), torch.int32)  # each half is aligned
        self._tokens, self._logprobs = self._result[:, :rows]
        self._sampled = ops.zeros((rows,), torch.int32)
        self.replay = ops.capture(self._run)

    def _run(self) -> None:
        model = self._model
        ops = self._model.backend
        layout = self.inputs.layout
        settings = self.inputs.settings
        scores = model.scores(model.logits(model.forward(self.inputs.tokens, layout)), layout, settings)
        if self._ranking.coupled:
            ops.sample(scores, layout, settings, self._sampled)
        ops.top_tokens(scores, layout, self._tokens, self._logprobs.view(torch.float32))
        if self._ranking.draws:
            draw_privately(ops, self._strategy, scores, layout, settings, self.q, self._tokens.flatten())

    def read(self, rows: list[int]) -> Ranked:
        tokens, logprobs = self._result.cpu().numpy().take(rows, axis=1)
        return Ranked(tokens, costs_of(logprobs.view(np.float32)), self.q, rows)


class RankingPass:
    """Runs up to `batch` segments of up to `width` tokens, in a step with about as many rows as they have."""

    def __init__(
        self, shared: DraftResources, strategy: Strategy, ranking: Ranking, batch: int, width: int
    ) -> None:
        requests = bucket(batch, shared.capacity.max_batch)
        self._most_rows, self._steps = requests * width, {}
        for rows in buckets(self._most_rows, self._most_rows):
            shape = requests, min(width, rows), rows
            key = (
                ranking,
                ranking.draws and damping(strategy),
                shape,
                shared.model.tiling.pass_key(rows, rows),
            )
            self._steps[rows] = shared.steps.get(
                key, 1, partial(RankingStep, shared, strategy, ranking, shape)
            )

    def __call__(self, segments: Sequence[Segment]) -> Ranked:
        step = self._steps[bucket(sum(len(each.tokens) for each in segments), self._most_rows)]
        spans = step.inputs.fill(segments)
        step.replay()
        return step.read([row for span in spans for row in range(span.start, span.stop)])
