"""Operands as the 8-byte fields of the C structs. It checks types and sizes, which C cannot."""

import struct
from functools import lru_cache

import torch
from torch import Tensor

from ssd_kernels.operands import TORCH_TYPES, BatchLayout, LayerCache
from ssd_kernels.settings import SETTINGS_WIDTH
from ssd_kernels.tiles import AttentionShape

TYPE_CODES = {"fp32": 0, "bf16": 1, "fp16": 2, "int8": 3, "int4": 4, "fp8": 5}  # c/formats.h
DTYPE_CODES = {dtype: TYPE_CODES[name] for name, dtype in TORCH_TYPES.items()}

StructFields = tuple[int, ...]


@lru_cache(maxsize=256)
def double(value: float) -> int:
    return int.from_bytes(struct.pack("<d", value), "little", signed=True)


def matrix(tensor: Tensor, rows: int, columns: int) -> StructFields:
    """Returns the address and row stride of an fp32 matrix, after checking its shape."""
    strides = tensor.stride()
    if (
        tensor.dtype is not torch.float32
        or tensor.shape != (rows, columns)
        or (strides[1] != 1 and columns > 1)
    ):
        raise ValueError(f"expected fp32 rows of shape {(rows, columns)}, not {_describe(tensor)}")
    return tensor.data_ptr(), strides[0]


def dense(tensor: Tensor, dtype: torch.dtype, count: int) -> int:
    """Returns a tensor's address, after checking that it holds at least `count` contiguous values."""
    if tensor.dtype is not dtype or tensor.numel() < count or not tensor.is_contiguous():
        raise ValueError(f"expected {count} contiguous values of {dtype}, not {_describe(tensor)}")
    return tensor.data_ptr()


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)} and strides {tensor.stride()}"


def layout_fields(layout: BatchLayout, count: int) -> StructFields:
    pages, scratch, packing = layout.block_tables.shape[1], layout.scratch, layout.packing
    requests = layout.request_count(count)
    if count > requests * layout.width:
        raise ValueError(f"{count} rows are not whole requests of {layout.width}")
    return (
        dense(layout.positions, torch.int32, count),
        dense(layout.block_tables, torch.int32, requests * pages),
        count,
        requests,
        layout.width,
        pages,
        layout.page_size,
        layout.offset,
        0 if scratch is None else dense(scratch.forks, torch.int32, count),
        0 if scratch is None else dense(scratch.slots, torch.int32, count * scratch.stride),
        0 if scratch is None else scratch.stride,
        0 if packing is None else dense(packing.requests, torch.int32, count),
        0 if packing is None else dense(packing.starts, torch.int32, requests + 1),
    )


def cache_fields(shape: AttentionShape, cache: LayerCache) -> StructFields:
    slots, dtype = cache.keys.shape[1], cache.keys.dtype
    count = shape.kv_heads * slots * shape.head_dim
    keys, values = dense(cache.keys, dtype, count), dense(cache.values, dtype, count)
    return keys, values, slots, DTYPE_CODES[dtype], shape.heads, shape.kv_heads, shape.head_dim


def score_rows_fields(scores: Tensor, layout: BatchLayout, settings: Tensor) -> StructFields:
    count, vocabulary = scores.shape
    return (
        *layout_fields(layout, count),
        dense(settings, torch.int32, layout.request_count(count) * SETTINGS_WIDTH),
        *matrix(scores, count, vocabulary),
        vocabulary,
    )
