"""What a part of a layer runs on: its weights, and one pass's buffers, tiles and layout."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.operands import BatchLayout, HeadNorm, LayerCache, Routing
from ssd_kernels.tiles import Shape, Tile
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.layers.experts import Experts
from ssd_runtime.models.layers.part import Part
from ssd_runtime.models.tiling import Tiling
from ssd_runtime.models.weights import LayerWeights


class LayerBuffers:
    """The values between a layer's ops, for up to `rows` rows. All layers share them."""

    def __init__(self, backend: Backend, config: ModelConfig, ranks: int, rows: int) -> None:
        self.ranks, self.norm_eps = ranks, config.norm_eps
        self.tensors = {
            each: backend.zeros(
                (rows * each.lines, each.width), torch.float32 if each.is_fp32 else backend.buffer_type
            )
            for each in config.buffers(ranks)
        }
        self.routings = {
            part: backend.empty_routing(rows, part.count, part.active)
            for part in config.parts
            if isinstance(part, Experts)
        }


@dataclass(frozen=True)
class LayerOps:
    backend: Backend
    layer: LayerWeights
    cache: LayerCache
    layout: BatchLayout
    ropes: Mapping[Part, Tensor]
    tiling: Tiling
    room: LayerBuffers
    rows: int

    @property
    def ranks(self) -> int:
        return self.room.ranks

    def buffers(self, part: Part) -> list[Tensor]:
        return [self.room.tensors[each][: self.rows * each.lines] for each in part.buffers(self.ranks)]

    def routing(self, part: Experts) -> Routing:
        return self.room.routings[part].first_rows(self.rows)

    def head_norm(self, query: str, key: str) -> HeadNorm:
        return HeadNorm(self.layer.norms[query], self.layer.norms[key], self.room.norm_eps)

    def tile(self, shape: Shape) -> Tile:
        return self.tiling.tile(shape, self.rows)

    def linear(self, x: Tensor, matrix: str, out: Tensor) -> None:
        weight = self.layer.matrices[matrix]
        self.backend.linear(x, weight, out, self.tile(weight.shape))
