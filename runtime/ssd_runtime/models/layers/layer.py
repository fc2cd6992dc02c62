"""A layer's parts."""

from typing import NamedTuple

from ssd_runtime.models.layers.attention import Attention
from ssd_runtime.models.layers.mlp import Mlp
from ssd_runtime.models.layers.part import Matrix


class LayerSpec(NamedTuple):
    attention: Attention
    mlp: Mlp

    def norms(self) -> dict[str, int]:
        return self.attention.norms() | self.mlp.norms()

    def matrices(self, ranks: int = 1) -> dict[str, Matrix]:
        return self.attention.matrices(ranks) | self.mlp.matrices(ranks)
