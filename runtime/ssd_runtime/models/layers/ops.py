"""What a part of a layer runs on: its weights, and one pass's buffers, tiles and layout."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.operands import BatchLayout, HeadNorm, LayerCache, Routing, Weight
from ssd_kernels.tiles import Shape, Tile


@dataclass(frozen=True)
class LayerOps:
    backend: Backend
    ranks: int
    matrices: Mapping[str, Weight]
    norms: Mapping[str, Tensor]
    norm_eps: float
    cache: LayerCache
    layout: BatchLayout
    rope: Tensor
    buffers: Sequence[Tensor]
    """Those that the part lists, cut to the pass's rows."""
    routing: Routing | None
    """Room for one, if the part has experts."""
    tile: Callable[[Shape], Tile]

    def head_norm(self, query: str, key: str) -> HeadNorm:
        return HeadNorm(self.norms[query], self.norms[key], self.norm_eps)

    def linear(self, x: Tensor, matrix: str, out: Tensor) -> None:
        weight = self.matrices[matrix]
        self.backend.linear(x, weight, out, self.tile(weight.shape))
