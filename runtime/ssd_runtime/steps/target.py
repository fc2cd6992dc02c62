"""The target's steps: a chunk of prefill, and a pass that verifies a batch (plain decoding is width 1)."""

import json
from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ssd_kernels.tiles import TileTable
from ssd_runtime.models.forward import Model
from ssd_runtime.models.kv_cache import KVCache
from ssd_runtime.models.reduce_methods import PEER_REDUCTION
from ssd_runtime.placement import Device
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import Capacity, EngineSpec, Options, Tiles
from ssd_runtime.steps.deadlines import failing_after
from ssd_runtime.steps.inputs import StepInputs
from ssd_runtime.steps.loading import load_model, open_device
from ssd_runtime.steps.rank_group import RankGroup
from ssd_runtime.steps.segment import Segment
from ssd_runtime.steps.sizes import BufferSizes, batch_ranges, bucket, buckets, target_sizes
from ssd_runtime.steps.step_cache import StepCache
from ssd_runtime.workers.messages import encode_json, from_json


class Pass(IntEnum):
    PREFILL = 0  # samples after the last row only
    VERIFY = 1  # samples after every row
    REJECTION = 2  # and first applies the rejection rule


_CONFIGURE = len(Pass)  # the one message to other ranks that is not a pass
_CAPTURE_SECONDS = 300.0  # for one step, which may have to compile its kernels


class StepShape(NamedTuple):
    kind: Pass
    requests: int
    width: int

    @property
    def sampled(self) -> int:
        """The rows that get logits."""
        return self.requests * (1 if self.kind is Pass.PREFILL else self.width)


class TargetStep:
    """Gives the target's token after each row, or NO_TOKEN. A drafted token that equals it is accepted."""

    logits: Tensor

    def __init__(self, model: Model, capacity: Capacity, shape: StepShape, q: Tensor) -> None:
        self._model, self._kind = model, shape.kind
        self.inputs = StepInputs(model.backend, capacity, shape.requests, shape.width)
        self.tokens = model.backend.zeros((shape.sampled,), torch.int32)
        self.q = q[: shape.sampled]
        self.replay = model.backend.capture(self._run)

    def _run(self) -> None:
        model, inputs = self._model, self.inputs
        states, layout = model.forward(inputs.tokens, inputs.layout), inputs.layout
        if self._kind is Pass.PREFILL:
            states, layout = inputs.last(states), inputs.last_layout
        self.logits = model.logits(states)
        scores = model.scores(self.logits, layout, inputs.settings)
        if self._kind is Pass.REJECTION:
            model.backend.reject(scores, layout, inputs.settings, inputs.drafted, self.q)
        model.backend.sample(scores, layout, inputs.settings, self.tokens)
        model.backend.mark_nonfinite(self.logits, self.tokens)


def _verify_shape(strategy: Strategy, requests: int) -> StepShape:
    rejects = strategy.lookahead and strategy.acceptance == "rejection"
    return StepShape(Pass.REJECTION if rejects else Pass.VERIFY, requests, strategy.lookahead + 1)


class TargetRunner:
    """Runs one rank of the target. Rank 0 is called by the engine, and the others `follow` it.

    It claims the thread that builds it, and must be used from that thread.
    """

    _model: Model
    _q: Tensor

    def __init__(self, spec: EngineSpec, device: Device, options: Options, group: RankGroup | None = None):
        self._capacity, self._group = spec.capacity, group
        self._capture_seconds = max(_CAPTURE_SECONDS, options.rank_timeout)
        self.backend = open_device(spec.numerics, device, options)
        try:
            self._loaded = load_model(spec.target, self.backend, spec.capacity, group)
            self.fast_paths = self.backend.fast_paths + ((PEER_REDUCTION,) if self._loaded.peers else ())
            """Those that passed their check on this rank, and are in use."""
            self.backend.claim_thread()
            slots = spec.capacity.kv_pages * spec.capacity.page_size
            self._cache = KVCache(self.backend, self._loaded.weights.shapes, slots)
            self._kept = StepCache(self.backend, self._loaded.weights.shapes.layers)
            self._sizes = BufferSizes()
            self._capture(spec.policy, spec.tiles.target)
        except BaseException:
            self.backend.close()
            raise

    def configure(self, policy: Policy, tiles: Tiles) -> None:
        if self._group:
            self._group.send(_CONFIGURE, encode_json([policy, tiles]))
        self._capture(policy, tiles.target)

    def prefill(self, segment: Segment) -> int:
        """Writes the segment's KV, and returns the token that follows it."""
        width = bucket(len(segment.tokens), self._capacity.prefill_chunk)
        return self._run(StepShape(Pass.PREFILL, 1, width), [segment], {})[0]

    def verify(
        self, segments: Sequence[Segment], strategy: Strategy, q: Mapping[int, Tensor]
    ) -> list[list[int]]:
        """Returns the target's token after each token of each segment. Segments may differ in length.

        `q` gives, by segment, the [drafted, vocabulary] probabilities that its draft was drawn from.
        """
        shape = _verify_shape(strategy, bucket(len(segments), self._capacity.max_batch))
        tokens = self._run(shape, segments, q)
        ends = range(shape.width, len(tokens) + 1, shape.width)
        return [tokens[end - len(segment.tokens) : end] for segment, end in zip(segments, ends, strict=False)]

    def logits(self, segment: int, count: int) -> NDArray[np.float32]:
        """Returns the latest step's unprocessed logits after a segment's last `count` tokens."""
        end = (segment + 1) * self._latest.sampled // self._latest.requests
        return self.steps[self._latest].logits[end - count : end].cpu().numpy()

    def sum_order(self) -> str | None:
        """Returns a key that is equal for targets that round alike. None if rounding varies with the step."""
        numerics, values = self.backend.numerics, self.tiling.order_values()
        if not numerics.deterministic and (self._group or any(values.values())):
            return None
        ranks = self._group.size if self._group else 1
        return json.dumps([numerics.backend, numerics.activations, numerics.kv, ranks, values])

    def follow(self, kind: int, parts: Sequence[bytes]) -> None:
        """Repeats the step, or the change of configuration, that rank 0 has sent."""
        if kind == _CONFIGURE:
            policy, tiles = json.loads(parts[0])
            self._capture(from_json(Policy, policy), from_json(Tiles, tiles).target)
        else:
            step = self.steps[StepShape(Pass(kind), *json.loads(parts[0]))]
            step.inputs.fill([Segment.from_bytes(part) for part in parts[1:]])
            step.replay()

    def _capture(self, policy: Policy, tiles: TileTable) -> None:
        capacity, chunk = self._capacity, self._capacity.prefill_chunk
        shapes = {StepShape(Pass.PREFILL, 1, width) for width in buckets(chunk, chunk)}
        for strategy, (low, high) in batch_ranges(policy, capacity).items():
            for requests in buckets(high, capacity.max_batch, low):
                shapes |= {_verify_shape(strategy, requests), StepShape(Pass.VERIFY, requests, 1)}
        self._reserve(target_sizes(policy, capacity), tiles)
        self._model = self._model.with_tiles(tiles)
        self.tiling = self._model.tiling
        self._barrier()
        # Every rank captures in the same order, largest first so that workspaces are sized once.
        ordered = sorted(shapes, key=lambda shape: (-shape.requests * shape.width, shape))
        with self._kept.selecting():
            self.steps = {shape: self._step(shape) for shape in ordered}
        self._barrier()

    def _reserve(self, needed: BufferSizes, tiles: TileTable) -> None:
        """Replaces the buffers, and so every step, if they are too small."""
        sizes = self._sizes.covering(needed)
        if sizes == self._sizes:
            return
        if self._sizes.rows:
            del self.steps, self._model, self._q
            self._kept.clear()
        rows = max(sizes.rows, self._capacity.prefill_chunk)
        self._model = Model(self._loaded, self._cache, tiles, rows, sizes.rows)
        self._q = self.backend.zeros((sizes.chain_q, self._model.vocabulary), torch.float32)
        self._sizes = sizes

    def _step(self, shape: StepShape) -> TargetStep:
        key = shape, self.tiling.pass_key(shape.requests * shape.width, shape.sampled)
        return self._kept.get(key, 1, partial(self._new_step, shape))

    def _new_step(self, shape: StepShape) -> TargetStep:
        late = (
            f"Capturing a step took over {self._capture_seconds:g} s, so a collective has probably hung. Run "
            "`ssd-tune bringup`, or raise rank_timeout above that if compiling is this slow here."
        )
        with failing_after(self._capture_seconds, self._group, late):
            return TargetStep(self._model, self._capacity, shape, self._q)

    def _barrier(self) -> None:
        if self._group:
            self._group.barrier()

    def _run(self, shape: StepShape, segments: Sequence[Segment], q: Mapping[int, Tensor]) -> list[int]:
        if self._group:
            self._group.send(shape.kind, json.dumps(shape[1:]).encode(), *map(Segment.to_bytes, segments))
        self._latest, step = shape, self.steps[shape]
        step.inputs.fill(segments, list(q))
        for index, probabilities in q.items():
            # Segments are padded on the left, and no drafted token follows a segment's last row.
            end = (index + 1) * shape.width
            first = end - len(segments[index].tokens)
            _copy(step.q[first : end - 1, : probabilities.shape[1]], probabilities)
        step.replay()
        if self._group:
            self._group.await_step()
        return step.tokens.tolist()


def _copy(destination: Tensor, source: Tensor) -> None:
    if destination.is_cpu and source.is_cpu:
        np.copyto(destination.numpy(), source.numpy())  # torch would wake its own threads on our cores
    else:
        destination.copy_(source, non_blocking=destination.is_cuda)
