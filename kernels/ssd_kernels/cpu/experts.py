"""The ops of a mixture of experts, as calls of the C functions of the same names."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ssd_kernels.cpu import arguments as fields
from ssd_kernels.cpu.arguments import StructFields, dense
from ssd_kernels.cpu.layers import CpuLayers
from ssd_kernels.operands import BatchLayout, Routing, Weight
from ssd_kernels.quantized import Quantized
from ssd_kernels.tiles import ExpertsShape, Tile


def _routing_fields(routing: Routing) -> StructFields:
    (rows, active), experts = routing.experts.shape, len(routing.starts) - 1
    if active > experts:
        raise ValueError(f"a row cannot choose {active} of {experts} experts")
    return (
        dense(routing.experts, torch.int32, 0),
        dense(routing.weights, torch.float32, rows * active),
        dense(routing.choices, torch.int32, rows * active),
        dense(routing.starts, torch.int32, 0),
        *(rows, active, experts),
    )


class CpuExperts(CpuLayers):
    def pack_experts(self, shape: ExpertsShape, matrices: Iterable[Tensor | Quantized]) -> Weight:
        return self._pack(shape, shape.expert, shape.experts, matrices)

    def route(self, logits: Tensor, layout: BatchLayout, routing: Routing, *, normalise: bool = True) -> None:
        rows = len(routing.experts)
        self._call(
            self._op("route"),
            (logits, layout, routing),
            *fields.layout_fields(layout, rows),
            *_routing_fields(routing),
            *fields.matrix(logits, rows, len(routing.starts) - 1),
            normalise,
        )

    def expert_linear(self, x: Tensor, weight: Weight, routing: Routing, out: Tensor, tile: Tile) -> None:
        shape, (*_, choices, starts, rows, active, experts) = weight.shape, _routing_fields(routing)
        if not isinstance(shape, ExpertsShape) or (shape.experts, shape.active) != (experts, active):
            raise ValueError(f"{shape.key} does not fit a routing to {active} of {experts} experts")
        self._call(
            self._linear_op("expert_linear", shape.format),
            (x, weight, routing, out),
            *self._linear_fields(
                x, weight, out, tile, rows, rows * (1 if shape.gated else active), rows * active
            ),
            *(choices, starts, experts, active),
        )

    def sum_experts(self, products: Tensor, routing: Routing, out: Tensor) -> None:
        hidden = out.shape[1]
        self._call(
            self._op("sum_experts"),
            (products, routing, out),
            *_routing_fields(routing),
            *fields.matrix(products, routing.experts.numel(), hidden),
            *fields.matrix(out, len(routing.experts), hidden),
            hidden,
        )
