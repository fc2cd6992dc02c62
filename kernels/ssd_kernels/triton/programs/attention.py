# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""Paged grouped-query attention for prefill, decode, verify and branches alike.

Keys come in blocks that start at multiples of BLOCK_N, and split s takes blocks s, s + splits, and so on.
So the order of a row's sums follows from its position alone, and the splits stay even at any length.
"""

import triton.language as tl

from ssd_kernels.triton.programs.language import NEG_INF, NO_POSITION, convert, dot, kernel

_FLOOR = tl.constexpr(-1e30)  # below every score, yet finite, so that a block with no key changes nothing


@kernel
def attend(
    queries, keys, values, sums, row_max, row_sum, scale, heads, kv_heads, splits, query_stride, head_stride,
    positions, block_tables, width, offset, pages, scratch_slot, scratch_stride, PAGE: tl.constexpr,
    DIM: tl.constexpr, OPERAND: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Attends to one split of the keys, for BLOCK_M (row, head) pairs that share a request and a KV head.

    A block that lies before every fork is loaded once for all the pairs. A later one differs between
    branches, so it is loaded once for each row, its `owner`, and hidden from the others. Either way a key
    stands at the same place in the same product, which keeps the bits equal.
    """
    group = heads // kv_heads
    tiles = (width * group + BLOCK_M - 1) // BLOCK_M
    request, first_pair = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK_M
    kv_head, split = tl.program_id(1), tl.program_id(2)
    pair = first_pair + tl.arange(0, BLOCK_M)
    row, head = request * width + pair // group, kv_head * group + pair % group
    start = tl.load(positions + row, mask=pair < width * group, other=-1)
    live = start >= 0
    position = tl.where(live, start + offset, -1)
    last = tl.max(position, 0)
    if last >= split * BLOCK_N:
        branches = scratch_stride > 0
        paged_end = tl.where(branches, last - offset, last + 1)
        blocks = last // BLOCK_N + 1
        common_blocks = tl.where(branches, tl.min(tl.where(live, start, NO_POSITION), 0) // BLOCK_N, blocks)
        common = (common_blocks - split + splits - 1) // splits
        forked = (blocks - split + splits - 1) // splits - common
        owners = (tl.minimum(first_pair + BLOCK_M, width * group) - 1) // group - first_pair // group + 1
        first_owner = request * width + first_pair // group

        d = tl.arange(0, BLOCK_D)[None, :]
        source = queries + row.to(tl.int64)[:, None] * query_stride + head[:, None] * DIM + d
        q = tl.load(source, mask=live[:, None] & (d < DIM), other=0.0)
        score_max = tl.full((BLOCK_M,), _FLOOR, tl.float32)
        exp_sum = tl.full((BLOCK_M,), 0, tl.float32)
        total = tl.full((BLOCK_M, BLOCK_D), 0, tl.float32)
        for step in range(common + forked * owners):
            shared = step < common
            late = tl.maximum(step - common, 0)
            owner = first_owner + late % owners
            block = tl.where(shared, step, common + late // owners) * splits + split
            key = block * BLOCK_N + tl.arange(0, BLOCK_N)
            owner_start = tl.load(positions + owner)
            fork = tl.where(shared, NO_POSITION, owner_start)
            end = tl.where(shared, last, tl.where(owner_start >= 0, owner_start + offset, -1))
            page = tl.load(block_tables + request * pages + key // PAGE, mask=key < paged_end, other=0)
            slot = tl.where(
                key < fork, page * PAGE + key % PAGE, scratch_slot + owner * scratch_stride + key - fork
            )
            place = kv_head.to(tl.int64) * head_stride + slot.to(tl.int64)[:, None] * DIM + d
            present = (key <= end)[:, None] & (d < DIM)
            k = tl.load(keys + place, mask=present, other=0.0)
            v = tl.load(values + place, mask=present, other=0.0)

            scores = dot(q, tl.trans(k), tl.full((BLOCK_M, BLOCK_N), 0, tl.float32), OPERAND) * scale
            reach = tl.where(shared, position, tl.where(row == owner, position, -1))
            scores = tl.where(key[None, :] <= reach[:, None], scores, NEG_INF)
            new_max = tl.maximum(score_max, tl.max(scores, 1))
            rescale = tl.exp2(score_max - new_max)
            weights = tl.exp2(scores - new_max[:, None])
            exp_sum = exp_sum * rescale + tl.sum(weights, 1)
            total = dot(convert(weights, OPERAND), v, total * rescale[:, None], OPERAND)
            score_max = new_max

        part = (row.to(tl.int64) * heads + head) * splits + split
        tl.store(row_max + part, score_max, mask=live)
        tl.store(row_sum + part, exp_sum, mask=live)
        tl.store(sums + part[:, None] * DIM + d, total, mask=live[:, None] & (d < DIM))


@kernel
def merge_splits(
    sums, row_max, row_sum, out, positions, offset, heads, out_stride, DIM: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_HEADS: tl.constexpr, SPLITS: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    split = tl.arange(0, SPLITS)[None, :]
    d = tl.arange(0, BLOCK_D)
    start = tl.load(positions + row)
    used = (head < heads)[:, None] & (split * BLOCK_N <= tl.where(start >= 0, start + offset, -1))
    part = (row * heads + head[:, None]) * SPLITS + split
    score_max = tl.load(row_max + part, mask=used, other=_FLOOR)
    exp_sum = tl.load(row_sum + part, mask=used, other=0.0)
    wanted = used[:, :, None] & (d < DIM)[None, None, :]
    total = tl.load(sums + part[:, :, None] * DIM + d[None, None, :], mask=wanted, other=0.0)
    weight = tl.exp2(score_max - tl.max(score_max, 1)[:, None])
    whole = tl.sum(exp_sum * weight, 1)
    merged = tl.sum(total * weight[:, :, None], 1) / tl.where(whole > 0, whole, 1.0)[:, None]
    where = out + row * out_stride + head[:, None] * DIM + d[None, :]
    tl.store(where, convert(merged, out.dtype.element_ty), mask=(head < heads)[:, None] & (d < DIM)[None, :])
