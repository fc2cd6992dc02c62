"""Tile parameters: the values that each accepts, and defaults that need no search."""

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum

from ssd_kernels.numerics import FloatType, Numerics
from ssd_kernels.tiles import AttentionShape, ExpertsShape, LinearShape, Shape, Tile

_SPLITS = (1, 2, 4, 8, 16)
_FULL_GRID = 256  # programs that keep a large GPU's memory system busy
_MOST_SPLIT_PROGRAMS = 1024  # beyond this a split only costs workspace
_SHORTEST_SPAN = 256
_FULL_UNSPLIT_GRID = 64  # programs of 64 rows or more that keep a GPU busy with no split


class Merge(IntEnum):
    """Who joins attention's splits. All three give the same bits."""

    SECOND_KERNEL = 0
    LAST_PROGRAM = 1
    ONE_PROGRAM = 2  # it runs every split, so that none is stored


def completed(shape: Shape, tile: Tile) -> Tile:
    """Returns the tile with the plain variant for each parameter that a file may leave out."""
    if isinstance(shape, ExpertsShape):
        return tile
    return {"serial": 0, "prefetch": 0, **tile} if isinstance(shape, LinearShape) else {"merge": 0, **tile}


def operand_type(shape: Shape, numerics: Numerics) -> FloatType:
    """Returns the type that a product runs in: the activations', unless that rounds the other operand."""
    if isinstance(shape, LinearShape) and shape.quantization:
        return numerics.activations
    other = shape.format if isinstance(shape, LinearShape) else numerics.kv
    return numerics.activations if other == numerics.activations else "fp32"


def _programs(shape: LinearShape, splits: int) -> int:
    """Returns how many programs one row gives work to."""
    matrices = shape.active if isinstance(shape, ExpertsShape) else 1
    return matrices * math.ceil(shape.weight_rows / 64) * splits


def _fills_unsplit(shape: LinearShape, rows: int, block_m: int, block_n: int) -> bool:
    blocks = math.ceil(rows / block_m) * (shape.experts if isinstance(shape, ExpertsShape) else 1)
    return blocks * math.ceil(shape.weight_rows / block_n) >= _FULL_UNSPLIT_GRID


def choices(shape: Shape, numerics: Numerics) -> Mapping[str, Sequence[int]]:
    wide = operand_type(shape, numerics) == "fp32"
    if isinstance(shape, AttentionShape):
        return {
            "block_m": (16, 32, 64),
            "block_n": (16, 32, 64, 128),
            "splits": (*_SPLITS, 32),
            "warps": (4, 8),
            "stages": (1, 2, 3, 5),  # page numbers take half the stages, so 4 buffers no more keys than 3
            "merge": [each.value for each in Merge],
        }
    product: dict[str, Sequence[int]] = {
        "block_m": (16, 32, 64, 128),
        "block_n": (64, 128),  # fewer would switch Hopper and Blackwell to another matrix instruction
        "block_k": (16, 32, 64) if wide else (32, 64, 128, 256),
        "splits": [n for n in _SPLITS if n == 1 or _programs(shape, n) <= _MOST_SPLIT_PROGRAMS],
        "warps": (4, 8),
        "stages": (2, 3, 4, 5, 6, 8),
        "serial": (0, 1),
    }
    if isinstance(shape, ExpertsShape):  # it cannot prefetch before it knows its expert
        return product
    # cuBLAS picks its order of summation by row count, and its fp32 obeys the caller's TF32 setting.
    cublas = not numerics.deterministic and not wide and not shape.quantization
    return {**product, "cublas": (0, 1) if cublas else (0,), "prefetch": (0, 512, 1024)}


def order_parameters(shape: Shape) -> Sequence[str]:
    if isinstance(shape, AttentionShape):
        return ("block_m", "block_n", "splits", "warps")  # a sum across keys follows the threads' layout
    return ("block_k", "splits")


def default(shape: Shape, rows: int, numerics: Numerics) -> Tile:
    """Returns a tile that fits the smallest shared memory of any supported GPU."""
    wide = operand_type(shape, numerics) == "fp32"
    if isinstance(shape, ExpertsShape):
        return _default_experts(shape, rows, wide)
    if isinstance(shape, LinearShape):
        tile = _default_linear(shape, rows, wide)
        fills = _fills_unsplit(shape, rows, tile["block_m"], tile["block_n"])
        serial = rows > 64 and tile["splits"] > 1 and fills
        return {**tile, "cublas": 0, "serial": int(serial), "prefetch": 512 if rows <= 64 else 0}
    tile = _default_attention(shape, wide, numerics.deterministic)
    merge = Merge.ONE_PROGRAM if rows * shape.heads >= _FULL_GRID * 32 else Merge.LAST_PROGRAM
    return {**tile, "merge": merge.value}


def _default_attention(shape: AttentionShape, wide: bool, deterministic: bool) -> Tile:
    if wide:
        warps = 4 if shape.head_dim <= 128 else 8
        return {"block_m": 16, "block_n": 16, "splits": 16, "warps": warps, "stages": 1}
    # A verify's rows share each load in a tall tile. A draft's branches take turns in one, so keep it short.
    block_m = 32 if deterministic and shape.head_dim <= 128 else 16
    block_n = 64 if shape.head_dim <= 128 else 32
    return {"block_m": block_m, "block_n": block_n, "splits": 16, "warps": 4, "stages": 3}


def _default_experts(shape: ExpertsShape, rows: int, wide: bool) -> Tile:
    """A block holds twice the mean expert's rows, since a second block would load the weights again."""
    tile = _default_linear(shape, min(rows, 2 * rows * shape.active // shape.experts), wide)
    programs = shape.touched(rows) * math.ceil(shape.weight_rows / tile["block_n"])
    if tile["splits"] == 1 or programs < _FULL_GRID:
        return {**tile, "serial": 0}
    return {**tile, "serial": 1, "block_m": min(tile["block_m"], 64)}  # 128 would spill before Hopper


def _default_linear(shape: LinearShape, rows: int, wide: bool) -> Tile:
    possible = [n for n in _SPLITS if n == 1 or shape.inputs >= n * _SHORTEST_SPAN]
    form = shape.quantization
    grid = 2 * _FULL_GRID if form and form.bits == 4 else _FULL_GRID  # each has half the bytes in flight
    splits = next((n for n in possible if _programs(shape, n) >= grid), possible[-1])
    tile = {"block_n": 64, "block_k": 128 if form else 64, "splits": splits, "warps": 4}
    if wide:
        return {**tile, "block_m": 16 if rows <= 16 else 32, "block_k": 16, "stages": 3}
    if rows <= 16:  # a program keeps several loads in flight, yet four programs share a multiprocessor
        return {**tile, "block_m": 16, "stages": 5}
    if form:  # before Hopper, widened weights leave no registers for 128 rows
        if rows > 64 and _fills_unsplit(shape, rows, 64, 128):
            return {**tile, "block_m": 64, "block_n": 128, "warps": 8, "stages": 3}
        return {**tile, "block_m": 32 if rows <= 32 else 64, "stages": 4}
    spills = (shape.heads and shape.heads.head_dim < 128) or shape.outputs % 16  # in the large tile
    if rows <= 64 or spills or not _fills_unsplit(shape, rows, 128, 128):
        return {**tile, "block_m": 64, "stages": 4}
    return {**tile, "block_m": 128, "block_n": 128, "warps": 8, "stages": 3}
