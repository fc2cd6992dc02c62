"""One rank's weights, packed for its back end."""

from dataclasses import dataclass

from torch import Tensor

from ssd_kernels.operands import HeadNorm, Weight
from ssd_runtime.models.config import ModelConfig, ModelShapes


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Tensor  # fp32 [hidden]
    qkv: Weight
    head_norm: HeadNorm | None
    output: Weight  # its bias, like that of `down`, is on rank 0 alone
    mlp_norm: Tensor
    gate_up: Weight
    down: Weight


@dataclass(frozen=True)
class ModelWeights:
    config: ModelConfig
    shapes: ModelShapes
    embedding: Weight  # the same object as `head` when they are tied
    layers: tuple[LayerWeights, ...]
    final_norm: Tensor
    head: Weight
