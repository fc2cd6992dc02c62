"""The dense gated MLP: down(activation(gate(x)) * up(x))."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ssd_kernels.tiles import Activation, LinearShape
from ssd_runtime.models.layers.part import UNSET, Block, Buffer, Matrix, Part

if TYPE_CHECKING:
    from torch import Tensor

    from ssd_runtime.models.layers.ops import LayerOps


@dataclass(frozen=True, kw_only=True)
class Mlp(Part):
    width: int
    activation: Activation = "silu"
    bias: bool = False
    modules: tuple[str, str, str] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
    """Of the gate, the up and the down projection. If the first two are one, the gate's rows come first."""
    norm: str = "post_attention_layernorm"

    def divides(self, ranks: int) -> bool:
        return self.width % ranks == 0

    def matrices(self, ranks: int) -> dict[str, Matrix]:
        (gate, up, down), inner = self.modules, self.width // ranks
        blocks = Block(gate, self.width), Block(up, self.width, self.width if gate == up else 0)
        widening = LinearShape(self.hidden, inner, UNSET, gated=True, activation=self.activation)
        narrowing = LinearShape(inner, self.hidden, UNSET)
        return {
            "gate_up": Matrix(widening, blocks, "outputs", self.bias),
            "down": Matrix(narrowing, (Block(down, self.hidden),), "inputs", self.bias, made_by=blocks),
        }

    def buffers(self, ranks: int) -> tuple[Buffer, ...]:
        return (Buffer("gated", self.width // ranks),)

    def run(self, ops: LayerOps, x: Tensor, out: Tensor) -> None:
        (gated,) = ops.buffers
        ops.linear(x, "gate_up", gated)
        ops.linear(gated, "down", out)
