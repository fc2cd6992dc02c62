"""Launches the ops of a mixture of experts. Every grid follows from the shapes alone."""

from torch import Tensor
from triton import cdiv, next_power_of_2

from ssd_kernels.operands import BatchLayout, Routing, Weight
from ssd_kernels.tiles import ExpertsShape, Tile
from ssd_kernels.triton.products import TritonProducts, gate_of
from ssd_kernels.triton.programs import experts

_FEW_CHOICES = 256  # one warp sorts these, and waits at no barrier


def _most_blocks(shape: ExpertsShape, rows: int, block_m: int) -> int:
    """Returns how many blocks the choices can need. A row chooses an expert at most once."""
    choices = rows * shape.active
    chosen = min(shape.experts, choices)
    return min(chosen + (choices - chosen) // block_m, shape.experts * cdiv(rows, block_m))


class TritonExperts(TritonProducts):
    def route(self, logits: Tensor, layout: BatchLayout, routing: Routing, *, normalise: bool = True) -> None:
        (rows, count), choices = logits.shape, len(routing.choices)
        self.launcher.launch(
            experts.choose_experts, (rows,),
            logits=logits, positions=layout.positions, experts=routing.experts, weights=routing.weights,
            logits_stride=logits.stride(0), EXPERTS=count, ACTIVE=routing.experts.shape[1],
            NORMALISE=normalise, BLOCK=next_power_of_2(count), num_warps=1,
        )  # fmt: skip
        warps = 1 if choices <= _FEW_CHOICES else 8
        self.launcher.launch(
            experts.sort_choices, (count + 1,),
            experts=routing.experts, choices=routing.choices, starts=routing.starts, rows=choices,
            BLOCK=warps * _FEW_CHOICES, num_warps=warps,
        )  # fmt: skip

    def expert_linear(self, x: Tensor, weight: Weight, routing: Routing, out: Tensor, tile: Tile) -> None:
        shape, rows = weight.shape, len(routing.experts)
        assert isinstance(shape, ExpertsShape)
        tile = self._checked(shape, rows, tile)
        self._launch_product(
            experts.expert_linear, _most_blocks(shape, rows, tile["block_m"]), x, weight, out, tile,
            choices=routing.choices, starts=routing.starts, weight_stride=weight.data.stride(0),
            scale_stride=0 if weight.scale is None else weight.scale.stride(0), EXPERTS=shape.experts,
            ACTIVE=shape.active, GATE=gate_of(shape),
            BLOCK_E=next_power_of_2(shape.experts),
        )  # fmt: skip

    def sum_experts(self, products: Tensor, routing: Routing, out: Tensor) -> None:
        (rows, hidden), block = out.shape, 512
        self.launcher.launch(
            experts.sum_experts, (rows, cdiv(hidden, block)),
            products=products, experts=routing.experts, weights=routing.weights, out=out, hidden=hidden,
            products_stride=products.stride(0), out_stride=out.stride(0), ACTIVE=routing.experts.shape[1],
            BLOCK=block,
        )  # fmt: skip
