"""One rank's weights, packed for its back end."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from ssd_kernels.operands import Weight
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.layers.layer import LayerSpec
from ssd_runtime.models.layers.part import Part
from ssd_runtime.models.shapes import ModelShapes


@dataclass(frozen=True)
class LayerWeights:
    spec: LayerSpec
    matrices: Mapping[str, Weight]
    """By the parts' names for them. The bias of one that is split by inputs is on rank 0 alone."""
    norms: Mapping[str, Tensor]
    """By module, in fp32."""

    def post_norm(self, part: Part) -> Tensor | None:
        return self.norms[part.post_norm] if part.post_norm else None


@dataclass(frozen=True)
class ModelWeights:
    config: ModelConfig
    shapes: ModelShapes
    embedding: Weight  # the same object as `head` when they are tied
    layers: tuple[LayerWeights, ...]
    final_norm: Tensor  # times the config's logit_scale
    head: Weight
