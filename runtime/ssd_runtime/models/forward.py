"""The forward pass. Prefill, decode, verify and branch decode differ only in their `BatchLayout`."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.operands import TORCH_TYPES, BatchLayout, LayerCache, Routing
from ssd_kernels.peers import PeerBuffers
from ssd_kernels.tiles import TileTable
from ssd_runtime.models.kv_cache import KVCache
from ssd_runtime.models.layers.experts import Experts
from ssd_runtime.models.layers.ops import LayerOps
from ssd_runtime.models.layers.part import Part
from ssd_runtime.models.reduce_methods import ReduceShape
from ssd_runtime.models.reduction import (
    ATTENTION,
    EMBEDDING,
    MLP,
    Reduction,
    ReductionBuffers,
    TensorParallel,
)
from ssd_runtime.models.tiling import Tiling
from ssd_runtime.models.weights import LayerWeights, ModelWeights


@dataclass(frozen=True)
class LoadedModel:
    """A model's weights on their device: the part that stays when the policy or the tiles change."""

    backend: Backend
    weights: ModelWeights
    ropes: Mapping[Part, Tensor]
    vocabulary: int
    """How many logits are used. A draft uses no more than the target has."""
    group: TensorParallel | None = None
    peers: PeerBuffers | None = None

    @property
    def reduction(self) -> ReduceShape | None:
        if self.group is None:
            return None
        sizes = self.weights.config.hidden, self.group.size, self.backend.buffer_type.itemsize
        return ReduceShape(*sizes, self.backend.numerics.deterministic, self.peers is not None)


class Model:
    """A loaded model with its cache, its tiles and buffers for steps of up to `rows` rows."""

    def __init__(
        self, loaded: LoadedModel, cache: KVCache, tiles: TileTable, rows: int, logit_rows: int
    ) -> None:
        self.backend, self.cache, self.vocabulary = loaded.backend, cache, loaded.vocabulary
        self._weights, self._ropes, self._group = loaded.weights, loaded.ropes, loaded.group
        self.tiling = Tiling(loaded.backend, loaded.weights.shapes, tiles, loaded.reduction)
        self._first_token = loaded.group.rank * loaded.weights.shapes.head.outputs if loaded.group else 0
        shapes, config, zeros = loaded.weights.shapes, loaded.weights.config, self.backend.zeros
        # transformers rounds the embedding's scale to the type that it runs in.
        scale = torch.tensor(
            config.embedding_scale, dtype=TORCH_TYPES[self.backend.numerics.activations], device="cpu"
        )
        # The residual is held divided by residual_scale, so that no output is scaled. Norms hide that.
        self._embedding_scale = float(scale) / config.residual_scale
        self._eps = config.norm_eps / config.residual_scale**2
        self._ranks = loaded.group.size if loaded.group else 1
        self._buffers = {
            each: zeros(
                (rows * each.lines, each.width), torch.float32 if each.is_fp32 else self.backend.buffer_type
            )
            for each in config.buffers(self._ranks)
        }
        self._routings: dict[Part, Routing] = {
            part: self.backend.empty_routing(rows, part.count, part.active)
            for part in config.parts
            if isinstance(part, Experts)
        }
        self._logits = zeros((logit_rows, shapes.head.outputs), torch.float32)
        self._scores = zeros((logit_rows, self.vocabulary), torch.float32)
        self._sums = ReductionBuffers(
            self.backend, rows, config.hidden, loaded.group, loaded.peers, self._logits.numel()
        )
        if self._group:
            self._all_logits = zeros((logit_rows, self._group.size * shapes.head.outputs), torch.float32)

    def with_tiles(self, tiles: TileTable) -> "Model":
        """Returns a model with these tiles that shares this one's buffers."""
        other = copy(self)
        other.tiling = self.tiling.with_table(tiles)
        return other

    def forward(self, tokens: Tensor, layout: BatchLayout) -> Tensor:
        """Writes the rows' KV and returns their final states, [rows, hidden]."""
        weights, post_norm = self._weights, None
        sums = self._sums.reduction(self.tiling.method(len(tokens)), len(tokens))
        self.backend.record_tokens(tokens, layout, self.cache.history)
        self.embed(tokens, sums.part(EMBEDDING))
        for index, (layer, cache) in enumerate(zip(weights.layers, self.cache.layers, strict=True)):
            post_norm = self._layer(layer, cache, layout, sums, MLP if index else EMBEDDING, post_norm)
        sums.add_norm(MLP, weights.final_norm, self._eps, post_norm)
        return sums.normed

    def final_states(self, rows: int) -> Tensor:
        """Returns where `forward` leaves the states of its first rows."""
        return self._sums.normed[:rows]

    def embed(self, tokens: Tensor, out: Tensor) -> None:
        self.backend.embed(self._weights.embedding, tokens, out, self._first_token, self._embedding_scale)

    def apply_layer(self, layer: LayerWeights, residual: Tensor, layout: BatchLayout) -> Tensor:
        """Adds one layer's output to `residual` (fp32), on one rank, using the cache's first layer.

        Returns what the final states would be if it were the last layer.
        """
        sums = self._sums.reduction(None, len(residual))
        sums.part(EMBEDDING).copy_(residual)
        post_norm = self._layer(layer, self.cache.layers[0], layout, sums, EMBEDDING, None)
        sums.add_norm(MLP, self._weights.final_norm, self._eps, post_norm)
        residual.copy_(sums.residual)
        return sums.normed

    def logits(self, states: Tensor) -> Tensor:
        """Returns the logits, fp32 [rows, vocabulary], valid until the next call."""
        count = len(states)
        logits, head = self._logits[:count], self._weights.head
        self.backend.linear(states, head, logits, self.tiling.tile(head.shape, count))
        if self._group:
            shards = self._sums.gather(logits).transpose(0, 1)  # [rows, ranks, shard]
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

    def constrained(self, logits: Tensor, table: Tensor, words: Tensor) -> Tensor:
        """Returns the logits after biases and masks, in the buffer that `scores` then rewrites."""
        out = self._scores[: len(logits)]
        self.backend.constrain(logits, table[: len(logits)], words, out)
        return out

    def _layer(
        self,
        layer: LayerWeights,
        cache: LayerCache,
        layout: BatchLayout,
        sums: Reduction,
        slot: int,
        post_norm: Tensor | None,
    ) -> Tensor | None:
        """Adds the partial sums in `slot` to the residual, and leaves the layer's last ones in MLP.

        Takes the norm that those sums go through first, if any, and returns the one for its own.
        """
        rows, rope = len(sums.normed), self._ropes[layer.spec.attention]
        for part, own_slot in zip(layer.spec, (ATTENTION, MLP), strict=True):
            buffers = [self._buffers[each][: rows * each.lines] for each in part.buffers(self._ranks)]
            routing = self._routings[part].first_rows(rows) if part in self._routings else None
            ops = LayerOps(
                self.backend, self._ranks, layer.matrices, layer.norms, self._weights.config.norm_eps,
                cache, layout, rope, buffers, routing, partial(self.tiling.tile, rows=rows),
            )  # fmt: skip
            sums.add_norm(slot, layer.norms[part.norm], self._eps, post_norm)
            part.run(ops, sums.normed, sums.part(own_slot))
            slot, post_norm = own_slot, layer.post_norm(part)
        return post_norm
