"""The values that ops take beside plain tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ssd_kernels.tiles import LinearShape

TORCH_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}


@dataclass(frozen=True)
class Weight:
    """A matrix in one back end's own layout. Only the back end that packed it may read it."""

    shape: LinearShape
    data: Tensor
    bias: Tensor | None = None  # fp32
    scale: Tensor | None = None  # fp32, one per weight row, for int8


@dataclass(frozen=True)
class Scratch:
    """Where branch rows keep their own keys: row r owns `stride` slots from `first_slot + r * stride`."""

    first_slot: int
    stride: int


@dataclass(frozen=True)
class BatchLayout:
    """Where each row of a step stands, and what it may see.

    Row r belongs to request `r // width` and stands at position `positions[r] + offset`. It sees every
    position up to its own. Position p lives in slot `block_tables[request, p // page_size] * page_size +
    p % page_size`. With `scratch`, rows are branches that forked at `positions[r]`: positions from there on
    live in the row's scratch slots.

    A negative `positions[r]` marks padding, anywhere in the step. Padding writes no slot and reads no table.
    Its activations must stay finite and its tokens inside the vocabulary; their values are not used.
    """

    width: int
    positions: Tensor  # int32 [rows], contiguous
    block_tables: Tensor  # int32 [requests, pages], contiguous
    page_size: int  # any positive number
    offset: int = 0
    scratch: Scratch | None = None


@dataclass(frozen=True)
class LayerCache:
    keys: Tensor  # [kv_heads, slots, head_dim], contiguous, of the numerics' KV type
    values: Tensor


@dataclass(frozen=True)
class HeadNorm:
    """RMSNorm over each query head and key head, applied before RoPE."""

    query: Tensor  # fp32 [head_dim]
    key: Tensor
    eps: float


def quantize_int8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the matrix as symmetric int8 values, and one fp32 scale per row."""
    scale = (matrix.abs().amax(dim=1).float() / 127).clamp_min(1e-30)
    return (matrix / scale[:, None]).round_().clamp_(-127, 127).to(torch.int8), scale
