# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""Joins attention's splits. The order is written out, so that it does not follow the threads' layout."""

import triton
import triton.language as tl

from ssd_kernels.triton.programs.language import convert, kernel
from ssd_kernels.triton.programs.ordering import start_kernel

FLOOR = tl.constexpr(-1e30)  # below every score, yet finite, so that a block with no key changes nothing


@triton.jit
def no_splits(PAIRS: tl.constexpr, BLOCK_D: tl.constexpr, SPLITS: tl.constexpr):
    """Returns empty sums of weights and of values. From eight splits on, the weights have eight sums."""
    return tl.full((PAIRS, 8 if SPLITS >= 8 else 1), 0, tl.float32), tl.full((PAIRS, BLOCK_D), 0, tl.float32)


@triton.jit
def add_split(whole, merged, split, gap, exp_sum, total):
    """Adds a split whose largest score lies `gap` from the largest of all. Call it in split order."""
    weight = tl.exp2(gap)
    turn = (tl.arange(0, whole.shape[1])[None, :] - split) % whole.shape[1] == 0
    return whole + tl.where(turn, (exp_sum * weight)[:, None], 0.0), merged + total * weight[:, None]


@triton.jit
def store_merged(whole, merged, where, exists, DIM: tl.constexpr):
    if whole.shape[1] == 8:  # a sum of two has one order
        whole = tl.sum(tl.sum(tl.sum(tl.reshape(whole, (whole.shape[0], 2, 2, 2)), 3), 2), 1)[:, None]
    d = tl.arange(0, merged.shape[1])[None, :]
    result = convert(merged / tl.where(whole > 0, whole, 1.0), where.dtype.element_ty)
    tl.store(where[:, None] + d, result, mask=exists[:, None] & (d < DIM))


@triton.jit
def merge_stored(
    stored, part, position, used, where, exists, DIM: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """Merges the splits that other programs have stored. Each pair's start at `part`."""
    sums, row_max, row_sum = stored
    PAIRS: tl.constexpr = part.shape[0]
    every, d = tl.arange(0, SPLITS)[None, :], tl.arange(0, BLOCK_D)[None, :]
    filled = every * BLOCK_N <= position[:, None]
    top = tl.max(tl.load(row_max + part[:, None] + every, mask=filled, other=FLOOR, cache_modifier=".cg"), 1)
    whole, merged = no_splits(PAIRS, BLOCK_D, SPLITS)
    # As many splits' loads are in flight as the registers hold.
    AT_ONCE: tl.constexpr = 8 if PAIRS * BLOCK_D <= 1024 else 4 if PAIRS * BLOCK_D <= 4096 else 1
    for first in range(0, used, AT_ONCE):
        for ahead in tl.static_range(AT_ONCE):
            split = first + ahead
            wanted = tl.where(split < SPLITS, split * BLOCK_N, 2**30) <= position
            score_max = tl.load(row_max + part + split, mask=wanted, other=FLOOR, cache_modifier=".cg")
            exp_sum = tl.load(row_sum + part + split, mask=wanted, other=0.0, cache_modifier=".cg")
            source = sums + (part + split)[:, None] * DIM + d
            total = tl.load(source, mask=wanted[:, None] & (d < DIM), other=0.0, cache_modifier=".cg")
            whole, merged = add_split(whole, merged, split, score_max - top, exp_sum, total)
    store_merged(whole, merged, where, exists, DIM)


@kernel
def merge_splits(
    sums, row_max, row_sum, out, positions, offset, heads, out_stride, DIM: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_HEADS: tl.constexpr, SPLITS: tl.constexpr, BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    start_kernel(PDL)
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    start = tl.load(positions + row)
    last = tl.where(start >= 0, start + offset, -1)
    merge_stored(
        (sums, row_max, row_sum), (row * heads + head) * SPLITS, tl.where(head < heads, last, -1),
        tl.minimum((last + BLOCK_N) // BLOCK_N, SPLITS), out + row * out_stride + head * DIM, head < heads,
        DIM, BLOCK_N, BLOCK_D, SPLITS,
    )  # fmt: skip
