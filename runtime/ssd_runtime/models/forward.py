"""The forward pass. Prefill, decode, verify and branch decode differ only in their `BatchLayout`."""

from copy import copy
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.operands import BatchLayout, Weight
from ssd_kernels.tiles import TileTable
from ssd_runtime.models.kv_cache import KVCache
from ssd_runtime.models.tiling import Tiling
from ssd_runtime.models.weights import ModelWeights


class TensorParallel(Protocol):
    """The collectives that join the shards of a model. They are called inside captured steps."""

    rank: int
    size: int

    def all_gather(self, parts: Tensor, part: Tensor) -> None:
        """Sets parts[r] to rank r's `part`. Both are contiguous fp32."""

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        """Sets received[r] to rank r's sent[self.rank]. Both are contiguous."""

    def all_reduce(self, part: Tensor) -> None:
        """Sums `part` over the ranks, in place and in any order."""


@dataclass(frozen=True)
class LoadedModel:
    """A model's weights on their device: the part that stays when the policy or the tiles change."""

    backend: Backend
    weights: ModelWeights
    rope: Tensor
    vocabulary: int
    """How many logits are used. A draft uses no more than the target has."""
    group: TensorParallel | None = None


class Model:
    """A loaded model with its cache, its tiles and buffers for steps of up to `rows` rows."""

    def __init__(
        self, loaded: LoadedModel, cache: KVCache, tiles: TileTable, rows: int, logit_rows: int
    ) -> None:
        self.backend, self.cache, self.vocabulary = loaded.backend, cache, loaded.vocabulary
        self._weights, self._rope, self._group = loaded.weights, loaded.rope, loaded.group
        self.tiling = Tiling(loaded.backend, loaded.weights.shapes, tiles)
        self._first_token = loaded.group.rank * loaded.weights.shapes.head.outputs if loaded.group else 0
        shapes, hidden = loaded.weights.shapes, loaded.weights.config.hidden
        zeros, between_ops = self.backend.zeros, self.backend.buffer_type
        self._residual = zeros((rows, hidden), torch.float32)
        self._part = zeros((rows, hidden), torch.float32)
        self._normed = zeros((rows, hidden), between_ops)
        self._qkv = zeros((rows, shapes.qkv.outputs), between_ops)
        self._attended = zeros((rows, shapes.output.inputs), between_ops)
        self._gated = zeros((rows, shapes.down.inputs), between_ops)
        self._logits = zeros((logit_rows, shapes.head.outputs), torch.float32)
        self._scores = zeros((logit_rows, self.vocabulary), torch.float32)
        if self._group:
            widest = max(self._part.numel(), self._logits.numel())
            self._gathered = zeros((self._group.size * widest,), torch.float32)
            self._all_logits = zeros((logit_rows, self._group.size * shapes.head.outputs), torch.float32)

    def with_tiles(self, tiles: TileTable) -> "Model":
        """Returns a model with these tiles that shares this one's buffers."""
        other = copy(self)
        other.tiling = self.tiling.with_table(tiles)
        return other

    def forward(self, tokens: Tensor, layout: BatchLayout) -> Tensor:
        """Writes the rows' KV and returns their final states, [rows, hidden]."""
        ops, weights, count = self.backend, self._weights, len(tokens)
        shape, eps = weights.shapes.attention, weights.config.norm_eps
        residual, part, x = self._residual[:count], self._part[:count], self._normed[:count]
        qkv, attended, gated = self._qkv[:count], self._attended[:count], self._gated[:count]
        queries, parts = qkv[:, : attended.shape[1]], part[None]
        qkv_tile, attention_tile = self.tiling.tile(weights.shapes.qkv, count), self.tiling.tile(shape, count)

        ops.record_tokens(tokens, layout, self.cache.history)
        ops.embed(weights.embedding, tokens, part, self._first_token)
        for index, (layer, cache) in enumerate(zip(weights.layers, self.cache.layers, strict=True)):
            summands = self._from_all_ranks(parts)
            ops.add_rms_norm(summands, residual, layer.attention_norm, eps, x, first=index == 0)
            ops.linear_rope(x, layer.qkv, qkv, qkv_tile, shape, layout, self._rope, cache, layer.head_norm)
            ops.attention(shape, queries, layout, cache, attended, attention_tile)
            self._linear(attended, layer.output, part, count)
            ops.add_rms_norm(self._from_all_ranks(parts), residual, layer.mlp_norm, eps, x)
            self._linear(x, layer.gate_up, gated, count)
            self._linear(gated, layer.down, part, count)
        ops.add_rms_norm(self._from_all_ranks(parts), residual, weights.final_norm, eps, x)
        return x

    def logits(self, states: Tensor) -> Tensor:
        """Returns the logits, fp32 [rows, vocabulary], valid until the next call."""
        count = len(states)
        logits = self._logits[:count]
        self._linear(states, self._weights.head, logits, count)
        if self._group:
            shards = self._gather(self._group, logits).transpose(0, 1)  # [rows, ranks, shard]
            logits = self._all_logits[:count]
            joined = logits.view(shards.shape)

            def join() -> None:
                joined.copy_(shards)

            self.backend.call_torch(join)
        return logits[:, : self.vocabulary]

    def scores(self, logits: Tensor, layout: BatchLayout, settings: Tensor) -> Tensor:
        """Returns the logits after each request's sampling settings, valid until the next call."""
        scores = self._scores[: len(logits)]
        self.backend.process_logits(logits, layout, settings, self.cache.history, scores)
        return scores

    def _linear(self, x: Tensor, weight: Weight, out: Tensor, count: int) -> None:
        self.backend.linear(x, weight, out, self.tiling.tile(weight.shape, count))

    def _from_all_ranks(self, own: Tensor) -> Tensor:
        """Turns this rank's [1, rows, hidden] into every rank's partial sum, to be added in rank order."""
        group = self._group
        if group is None:
            return own
        if self.backend.numerics.deterministic:
            return self._gather(group, own[0])
        self.backend.call_torch(lambda: group.all_reduce(own))
        return own

    def _gather(self, group: TensorParallel, part: Tensor) -> Tensor:
        parts = self._gathered[: group.size * part.numel()].view(group.size, *part.shape)
        self.backend.call_torch(lambda: group.all_gather(parts, part))
        return parts
