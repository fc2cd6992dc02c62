"""The target's steps. A round alone is one (plain decoding is a verify of width 1).

A pass that reads prompts is two: the layers over all its packed rows, then the head over the first rows,
which are those that need a token. So the number of shapes is a sum, and not a product.
"""

from enum import IntEnum
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ssd_runtime.models.forward import Model
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import Capacity
from ssd_runtime.steps.constraints import ConstraintInputs
from ssd_runtime.steps.inputs import StepInputs
from ssd_runtime.steps.sizes import BufferSizes, batch_ranges, bucket, buckets, pass_rows, uses_rejection


class Pass(IntEnum):
    PREFILL = 0  # the layers alone
    VERIFY = 1  # samples after every row
    REJECTION = 2  # and first applies the rejection rule
    TREE = 3  # verifies rows that may lie in scratch slots
    HEAD = 4  # samples after the first rows of a PREFILL
    REJECTION_HEAD = 5


class StepShape(NamedTuple):
    kind: Pass
    requests: int
    width: int
    packed_rows: int = 0
    """If above 0, the requests share this many rows."""

    @property
    def rows(self) -> int:
        return self.packed_rows or self.requests * self.width

    @property
    def sampled(self) -> int:
        """The rows that get logits."""
        return 0 if self.kind is Pass.PREFILL else self.rows

    @property
    def is_head(self) -> bool:
        return self.kind in (Pass.HEAD, Pass.REJECTION_HEAD)


class TargetStep:
    """Gives the target's token after each row, or NO_TOKEN. A drafted token that equals it is accepted."""

    logits: Tensor

    def __init__(self, model: Model, capacity: Capacity, shape: StepShape, q: Tensor, prompts: StepInputs):
        """`prompts` is the buffer that all the steps of passes with prompts share."""
        self._model, self._shape = model, shape
        if shape.kind is Pass.PREFILL or shape.is_head:
            self.inputs = prompts.leading(shape.rows)
        else:
            self.inputs = StepInputs(model.backend, capacity, *shape[1:], trees=shape.kind is Pass.TREE)
        self.tokens = model.backend.zeros((shape.sampled,), torch.int32)
        self.q = q[: shape.sampled]
        self.replay = model.backend.capture(self._run)

    def resample(self, constraints: ConstraintInputs) -> None:
        """Samples again from the latest logits, under biases and masks. Steps without them pay nothing."""
        self._sample(self._model.constrained(self.logits, constraints.table, constraints.words))

    def _run(self) -> None:
        model, inputs = self._model, self.inputs
        if not self._shape.is_head:
            model.forward(inputs.tokens, inputs.layout)
        if self._shape.sampled:
            self.logits = model.logits(model.final_states(inputs.rows))
            self._sample(self.logits)

    def _sample(self, logits: Tensor) -> None:
        model, inputs, layout = self._model, self.inputs, self.inputs.layout
        scores = model.scores(logits, layout, inputs.settings)
        if self._shape.kind in (Pass.REJECTION, Pass.REJECTION_HEAD):
            model.backend.reject(scores, layout, inputs.settings, inputs.drafted, self.q)
        model.backend.sample(scores, layout, inputs.settings, self.tokens)
        model.backend.mark_nonfinite(self.logits, self.tokens)


def verify_shape(strategy: Strategy, requests: int, rows: int, most_requests: int) -> StepShape:
    """Returns the shape for these requests and rows. `most_requests` is the largest captured batch."""
    rejects, width = uses_rejection(strategy), strategy.most_drafted + 1
    kind = Pass.TREE if strategy.is_tree else Pass.REJECTION if rejects else Pass.VERIFY
    if not strategy.varies:
        return StepShape(kind, bucket(requests, most_requests), width)
    rows = bucket(rows, most_requests * width)  # packed, so that short proposals cost less
    return StepShape(kind, most_requests, min(width, rows), rows)


def prefill_shape(rows: int, capacity: Capacity, sizes: BufferSizes) -> StepShape:
    """Returns the shape for a pass that reads prompts. Most fill the budget, so that is a size of its own."""
    most = capacity.prefill_chunk if rows <= capacity.prefill_chunk else pass_rows(capacity, sizes.rows)
    return StepShape(Pass.PREFILL, 1, bucket(rows, most))


def head_shape(rows: int, rejects: bool, sizes: BufferSizes) -> StepShape:
    kind, most = (Pass.REJECTION_HEAD, sizes.chain_q) if rejects else (Pass.HEAD, sizes.rows)
    return StepShape(kind, 1, bucket(rows, most))


def policy_shapes(policy: Policy, capacity: Capacity, sizes: BufferSizes) -> set[StepShape]:
    """Returns the shape of every step that the policy can run, in buffers of these sizes."""
    shapes = set()
    for strategy, (low, high) in batch_ranges(policy, capacity).items():
        beside = (high - 1) * (strategy.most_drafted + 1)  # one request is reading its prompt
        shapes |= {prefill_shape(rows + 1, capacity, sizes) for rows in range(pass_rows(capacity, beside))}
        shapes |= {head_shape(rows + 1, False, sizes) for rows in range(beside + 1)}
        if uses_rejection(strategy):
            shapes |= {head_shape(rows, True, sizes) for rows in range(2, beside + 2)}
        batches = buckets(high, capacity.max_batch, low)
        shapes |= {StepShape(Pass.VERIFY, requests, 1) for requests in batches}
        most = batches[0] * (strategy.most_drafted + 1)
        rows = buckets(most, most, low + 1) if strategy.varies else [0]
        shapes |= {verify_shape(strategy, *size, batches[0]) for size in product(batches, rows)}
    return shapes
