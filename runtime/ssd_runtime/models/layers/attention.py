"""Grouped-query attention with RoPE, over the whole text or a sliding window."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ssd_kernels.tiles import AttentionShape, LinearShape
from ssd_runtime.models.layers.part import UNSET, Block, Buffer, Matrix, Part

if TYPE_CHECKING:
    from torch import Tensor

    from ssd_runtime.models.layers.ops import LayerOps

_HEAD_NORMS = "self_attn.q_norm", "self_attn.k_norm"


@dataclass(frozen=True)
class Rope:
    theta: float
    kind: str = "default"
    parameters: Mapping[str, Any] = field(default_factory=dict, hash=False)
    fraction: float = 1.0
    """The share of each head that is rotated."""

    def is_stretched(self, context: int) -> bool:
        """Tells whether an engine with this context takes the frequencies for long texts."""
        return self.kind in ("dynamic", "longrope") and context > self.parameters["original_context"]


@dataclass(frozen=True, kw_only=True)
class Attention(Part):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    window: int = 0
    scale: float | None = None
    """Of the scores, if it is not 1 / sqrt(head_dim). The RoPE table carries the difference."""
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm: bool = False
    fused: bool = False
    """Whether queries, keys and values are stored as one matrix."""
    norm: str = "input_layernorm"

    @property
    def rotated(self) -> int:
        return int(self.head_dim * self.rope.fraction)

    def shape(self, ranks: int) -> AttentionShape:
        return AttentionShape(self.heads // ranks, max(1, self.kv_heads // ranks), self.head_dim, self.window)

    def norms(self) -> dict[str, int]:
        return super().norms() | dict.fromkeys(_HEAD_NORMS if self.head_norm else (), self.head_dim)

    def divides(self, ranks: int) -> bool:
        return self.heads % ranks == 0 and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0)

    def matrices(self, ranks: int) -> dict[str, Matrix]:
        shape, size, (projected, attended) = self.shape(ranks), self.head_dim, self.buffers(ranks)
        queries, keys = self.heads * size, self.kv_heads * size
        blocks = tuple(
            Block("self_attn.qkv_proj", rows, first, size)
            if self.fused
            else Block(f"self_attn.{name}_proj", rows, 0, size)
            for name, rows, first in (("q", queries, 0), ("k", keys, queries), ("v", keys, queries + keys))
        )
        qkv = LinearShape(self.hidden, projected.width, UNSET, heads=shape, head_norm=self.head_norm)
        output = LinearShape(attended.width, self.hidden, UNSET)
        stored = Block("self_attn.o_proj", self.hidden)
        return {
            "qkv": Matrix(qkv, blocks, "outputs", self.qkv_bias, order=self._order(shape)),
            "output": Matrix(output, (stored,), "inputs", self.output_bias),
        }

    def buffers(self, ranks: int) -> tuple[Buffer, ...]:
        shape = self.shape(ranks)
        queries, keys = shape.heads * self.head_dim, shape.kv_heads * self.head_dim
        return Buffer("qkv", queries + 2 * keys), Buffer("attended", queries)

    def run(self, ops: LayerOps, x: Tensor, out: Tensor) -> None:
        shape, (qkv, attended), weight = self.shape(ops.ranks), ops.buffers, ops.matrices["qkv"]
        backend, layout, cache = ops.backend, ops.layout, ops.cache
        norm = ops.head_norm(*_HEAD_NORMS) if self.head_norm else None
        backend.linear_rope(x, weight, qkv, ops.tile(weight.shape), shape, layout, ops.rope, cache, norm)
        backend.attention(shape, qkv[:, : attended.shape[1]], layout, cache, attended, ops.tile(shape))
        ops.linear(attended, "output", out)

    def _order(self, shape: AttentionShape) -> tuple[int, ...]:
        """Moves the pairs that partial RoPE rotates half a head apart, where the kernels expect them.

        Queries and keys move alike, so no score changes. The table turns the other pairs by zero.
        """
        size, half = self.head_dim, self.rotated // 2
        if 2 * half == size:
            return ()
        middle, turned = size // 2 + half, (shape.heads + shape.kv_heads) * size
        head = [*range(half), *range(2 * half, middle), *range(half, 2 * half), *range(middle, size)]
        values = range(turned, turned + shape.kv_heads * size)
        return *(start + each for start in range(0, turned, size) for each in head), *values
