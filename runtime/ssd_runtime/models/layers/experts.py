"""A mixture of experts: many MLPs, of which a router picks a few for each token.

Ranks divide every expert as they would a dense MLP, so their work is equal however the tokens are routed.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ssd_kernels.tiles import ExpertsShape, LinearShape
from ssd_runtime.models.layers.mlp import Mlp
from ssd_runtime.models.layers.part import UNSET, Block, Buffer, Matrix

if TYPE_CHECKING:
    from torch import Tensor

    from ssd_runtime.models.layers.ops import LayerOps


def expert_modules(block: str, *names: str) -> tuple[str, str, str]:
    """Returns `Mlp.modules` for the experts of the module `block`."""
    gate, up, down = (
        f"{block}.experts.{{}}.{name}" for name in names or ("gate_proj", "up_proj", "down_proj")
    )
    return gate, up, down


@dataclass(frozen=True, kw_only=True)
class Experts(Mlp):
    count: int
    active: int
    normalise: bool = True
    """Whether the chosen experts' weights sum to 1."""
    router: str = "mlp.gate"
    modules: tuple[str, str, str] = expert_modules("mlp")

    def stacks(self) -> dict[str, str]:
        """Returns the tensors that may hold all experts at once, each with the matrix that it holds."""
        experts = self.modules[0].partition(".{}")[0]
        return {f"{experts}.gate_up_proj": "gate_up", f"{experts}.down_proj": "down"}

    def matrices(self, ranks: int) -> dict[str, Matrix]:
        scores = LinearShape(self.hidden, self.count, UNSET)
        return {"router": Matrix(scores, (Block(self.router, self.count),), "none")} | {
            name: replace(
                each, shape=ExpertsShape(**vars(each.shape), experts=self.count, active=self.active)
            )
            for name, each in super().matrices(ranks).items()
        }

    def buffers(self, ranks: int) -> tuple[Buffer, ...]:
        return (
            Buffer("router", self.count, is_fp32=True),
            Buffer("gated", self.width // ranks, self.active),
            Buffer("products", self.hidden, self.active, is_fp32=True),
        )

    def run(self, ops: LayerOps, x: Tensor, out: Tensor) -> None:
        (logits, gated, products), routing = ops.buffers, ops.routing
        gate_up, down = ops.matrices["gate_up"], ops.matrices["down"]
        assert routing
        ops.linear(x, "router", logits)
        ops.backend.route(logits, ops.layout, routing, normalise=self.normalise)
        ops.backend.expert_linear(x, gate_up, routing, gated, ops.tile(gate_up.shape))
        ops.backend.expert_linear(gated, down, routing, products, ops.tile(down.shape))
        ops.backend.sum_experts(products, routing, out)
