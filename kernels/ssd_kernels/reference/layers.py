"""The ops of a transformer layer."""

from functools import reduce
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from ssd_kernels.backend import Backend
from ssd_kernels.operands import TORCH_TYPES, BatchLayout, HeadNorm, LayerCache, Routing, Weight
from ssd_kernels.quantized import Quantized
from ssd_kernels.reference.addressing import live_rows, visible_slots
from ssd_kernels.rounding import in_format
from ssd_kernels.tiles import AttentionShape, ExpertsShape, LinearShape, Tile

_WIDENED_ELEMENTS = 1 << 19  # weights are widened in blocks that stay in cache


def _normalise(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.double()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    (low, high), (cos, sin) = x.chunk(2, -1), angles.double().chunk(2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def widened(weight: Weight, rows: slice | Tensor = slice(None), dtype: torch.dtype = torch.float64) -> Tensor:
    """Returns rows of a weight that the reference back end packed, as floats."""
    form = weight.shape.quantization
    if form is None or weight.scale is None:
        return weight.data[rows].to(dtype)
    return Quantized(form, weight.shape.inputs, weight.data, weight.scale, weight.zeros)[rows].widened(dtype)


class ReferenceLayers(Backend):
    def pack(self, shape: LinearShape, matrix: Tensor | Quantized, bias: Tensor | None = None) -> Weight:
        bias = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        held = in_format(shape, matrix, self.device)
        if isinstance(held, Tensor):
            return Weight(shape, held.to(self.device, TORCH_TYPES[shape.format], copy=True), bias)
        values, scales = (each.to(self.device, copy=True) for each in (held.values, held.scales))
        zeros = None if held.zeros is None else held.zeros.to(self.device, copy=True)
        return Weight(shape, values, bias, scales, zeros)

    def embed(
        self, table: Weight, tokens: Tensor, out: Tensor, first_token: int = 0, scale: float = 1
    ) -> None:
        wanted = tokens.long() - first_token
        held = wanted.clamp(0, table.shape.outputs - 1)
        found = widened(table, held, torch.float32)
        out.copy_(torch.where((held == wanted)[:, None], found * scale, 0))

    def add_rms_norm(
        self,
        parts: Tensor,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        out: Tensor,
        *,
        first: bool = False,
        post_norm: Tensor | None = None,
    ) -> None:
        if first:
            residual.zero_()
        if post_norm is not None:
            parts = _normalise(reduce(torch.add, parts), post_norm, eps).float()[None]
        for part in parts:
            residual.add_(part)
        out.copy_(_normalise(residual, weight, eps))

    def linear(self, x: Tensor, weight: Weight, out: Tensor, tile: Tile) -> None:
        x = x.to(TORCH_TYPES[self.numerics.activations]).double()
        step = max(1, _WIDENED_ELEMENTS // weight.shape.inputs)
        blocks = (slice(first, first + step) for first in range(0, weight.shape.weight_rows, step))
        y = torch.cat([x @ widened(weight, block).T for block in blocks], dim=1)
        if weight.bias is not None:
            y += weight.bias
        if weight.shape.gated:
            gate, up = y.chunk(2, dim=1)
            y = (silu(gate) if weight.shape.activation == "silu" else gelu(gate, approximate="tanh")) * up
        out.copy_(y)

    def route(self, logits: Tensor, layout: BatchLayout, routing: Routing, *, normalise: bool = True) -> None:
        real, active = layout.positions[:, None] >= 0, routing.experts.shape[1]
        best = logits.sort(dim=1, descending=True, stable=True).indices[:, :active]  # NaNs come first
        wide = logits.double()
        weights = wide.gather(1, best).softmax(1) if normalise else wide.softmax(1).gather(1, best)
        routing.experts.copy_(best.where(real, -1))
        routing.weights.copy_(weights.where(real, 0))
        experts, numbers = routing.experts.flatten().sort(stable=True)
        real = experts >= 0
        routing.choices[: int(real.sum())] = numbers[real]
        routing.starts.copy_(torch.searchsorted(experts[real], torch.arange(len(routing.starts)).to(experts)))

    def expert_linear(self, x: Tensor, weight: Weight, routing: Routing, out: Tensor, tile: Tile) -> None:
        shape = weight.shape
        assert isinstance(shape, ExpertsShape)
        for index, (start, end) in enumerate(pairwise(routing.starts.tolist())):
            if end > start:
                choices = routing.choices[start:end].long()
                scale, zeros = (
                    None if each is None else each[index] for each in (weight.scale, weight.zeros)
                )
                own, result = Weight(shape.expert, weight.data[index], None, scale, zeros), out[choices]
                self.linear(x[choices // shape.active if shape.gated else choices], own, result, tile)
                out[choices] = result

    def sum_experts(self, products: Tensor, routing: Routing, out: Tensor) -> None:
        weighted = products.double().unflatten(0, routing.weights.shape) * routing.weights[..., None]
        out.copy_(weighted.sum(1).where(routing.experts[:, :1] >= 0, 0))

    def rope_write(
        self,
        shape: AttentionShape,
        qkv: Tensor,
        layout: BatchLayout,
        rope: Tensor,
        cache: LayerCache,
        norm: HeadNorm | None = None,
    ) -> None:
        for row, position in live_rows(layout):
            heads = qkv[row].view(-1, shape.head_dim)
            q, k, v = torch.split(heads.double(), [shape.heads, shape.kv_heads, shape.kv_heads])
            if norm is not None:
                q, k = _normalise(q, norm.query, norm.eps), _normalise(k, norm.key, norm.eps)
            slot = int(visible_slots(layout, row)[-1])
            heads[: shape.heads] = _rotate(q, rope[position])
            cache.keys[:, slot] = _rotate(k, rope[position])
            cache.values[:, slot] = v

    def attention(
        self,
        shape: AttentionShape,
        queries: Tensor,
        layout: BatchLayout,
        cache: LayerCache,
        out: Tensor,
        tile: Tile,
    ) -> None:
        out.zero_()
        for row, _ in live_rows(layout):
            slots = visible_slots(layout, row)[-shape.window :]
            q = queries[row].double().view(shape.kv_heads, -1, shape.head_dim)  # [kv_heads, group, head_dim]
            scores = q @ cache.keys[:, slots].double().mT * shape.head_dim**-0.5
            out[row] = (scores.softmax(-1) @ cache.values[:, slots].double()).flatten()

    def copy_slots(self, storage: Tensor, history: Tensor, sources: Tensor, destinations: Tensor) -> None:
        real = sources >= 0
        storage[:, destinations[real]] = storage[:, sources[real]]
        history[destinations[real]] = history[sources[real]]
