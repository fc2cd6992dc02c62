"""A model's dimensions, and what follows from them without its weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ssd_kernels.numerics import BYTES, FloatType, WeightFormat
from ssd_kernels.tiles import AttentionShape, LinearShape


@dataclass(frozen=True)
class Rope:
    theta: float
    kind: str = "default"
    parameters: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelConfig:
    family: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    norm_eps: float
    rope: Rope
    dtype: FloatType
    tied_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False
    end_tokens: tuple[int, ...] = ()

    def splits_over(self, ranks: int) -> bool:
        """Tells whether the model divides among `ranks`. With fewer KV heads than ranks, each is copied."""
        kv_fits = self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0
        return kv_fits and self.heads % ranks == 0 and self.intermediate % ranks == 0

    def shapes(self, ranks: int = 1, int8: bool = False) -> "ModelShapes":
        """Returns the shapes of one rank's ops. Its share of the vocabulary is rounded up and zero-padded."""
        form: WeightFormat = "int8" if int8 else self.dtype
        heads, kv_heads = self.heads // ranks, max(1, self.kv_heads // ranks)
        attention = AttentionShape(heads, kv_heads, self.head_dim)
        projected = (heads + 2 * kv_heads) * self.head_dim
        return ModelShapes(
            layers=self.layers,
            tied_embeddings=self.tied_embeddings,
            attention=attention,
            qkv=LinearShape(self.hidden, projected, form, heads=attention, head_norm=self.head_norm),
            output=LinearShape(heads * self.head_dim, self.hidden, form),
            gate_up=LinearShape(self.hidden, self.intermediate // ranks, form, gated=True),
            down=LinearShape(self.intermediate // ranks, self.hidden, form),
            head=LinearShape(self.hidden, math.ceil(self.vocabulary / ranks), form),
        )


@dataclass(frozen=True)
class ModelShapes:
    layers: int
    tied_embeddings: bool
    attention: AttentionShape
    qkv: LinearShape
    output: LinearShape
    gate_up: LinearShape
    down: LinearShape
    head: LinearShape

    @property
    def linear_calls(self) -> dict[LinearShape, int]:
        """How often one pass applies each shape."""
        calls = {self.head: 1}
        for shape in (self.qkv, self.output, self.gate_up, self.down):
            calls[shape] = calls.get(shape, 0) + self.layers
        return calls

    @property
    def streamed_bytes(self) -> int:
        """Weights that one pass reads."""
        return sum(shape.nbytes * calls for shape, calls in self.linear_calls.items())

    @property
    def weight_bytes(self) -> int:
        return self.streamed_bytes + (0 if self.tied_embeddings else self.head.nbytes)

    def kv_bytes_per_token(self, kv: FloatType) -> int:
        return 2 * self.layers * self.attention.kv_heads * self.attention.head_dim * BYTES[kv]
