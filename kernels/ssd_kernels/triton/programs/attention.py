# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""Paged grouped-query attention for prefill, decode, verify, branches and trees alike.

Keys come in blocks that start at multiples of BLOCK_N, and split s takes blocks s, s + splits, and so on.
So the order of a row's sums follows from its position alone, and the splits stay even at any length.
A window skips the blocks that no row of a program sees. The keys that it hides leave a sum as it was.
"""

import triton
import triton.language as tl

from ssd_kernels.triton.programs.language import NEG_INF, NO_POSITION, convert, dot, fork_of, kernel, slot_of
from ssd_kernels.triton.programs.merge import FLOOR, add_split, merge_stored, no_splits, store_merged
from ssd_kernels.triton.programs.ordering import arrives_last, start_kernel
from ssd_kernels.triton.tiling import Merge

_LAST_PROGRAM, _ONE_PROGRAM = tl.constexpr(Merge.LAST_PROGRAM.value), tl.constexpr(Merge.ONE_PROGRAM.value)
_REQUEST_BLOCK = tl.constexpr(32)


@triton.jit
def _find_tile(starts, packed, request_count, width, group, BLOCK_M: tl.constexpr):
    """Returns this program's request, the request's first row and end, and the tile's first pair in it.

    In a packed step, request i's tiles start at program i + starts[i] * group // BLOCK_M. That leaves each
    request enough programs, and at most one to spare, however the rows are shared.
    """
    program, tiles = tl.program_id(0), (width * group + BLOCK_M - 1) // BLOCK_M
    request, tile = program // tiles, program % tiles
    first_row, end_row = request * width, (request + 1) * width
    if packed != 0:
        request = -1
        for first in range(0, request_count, _REQUEST_BLOCK):
            each = first + tl.arange(0, _REQUEST_BLOCK)
            first_tiles = each + tl.load(starts + each, mask=each < request_count, other=0) * group // BLOCK_M
            request += tl.sum(((each < request_count) & (first_tiles <= program)).to(tl.int32), 0)
        first_row, end_row = tl.load(starts + request), tl.load(starts + request + 1)
        tile = program - request - first_row * group // BLOCK_M
    return request, first_row, end_row, tile * BLOCK_M


@triton.jit
def _plan_passes(row, position, last, forks, scratch_stride, BLOCK_N: tl.constexpr):
    """Divides the blocks between shared passes, which read pages alone, and the passes of single rows.

    Returns the last position that each pair sees in shared passes, the last that any does, the first block
    that holds a scratch key, and the first row and the length of a run that holds every branch row.
    """
    shared_reach, shared_last, first_late = position, last, last // BLOCK_N + 1
    first_owner, owners = 0, 1
    if scratch_stride > 0:
        fork = fork_of(row, position >= 0, forks, scratch_stride)
        branch = fork <= position
        first_late = tl.minimum(tl.min(tl.where(branch, fork, NO_POSITION), 0) // BLOCK_N, first_late)
        shared_reach = tl.where(branch, first_late * BLOCK_N - 1, position)
        shared_last = tl.max(shared_reach, 0)
        first_owner = tl.min(tl.where(branch, row, NO_POSITION), 0)
        owners = tl.maximum(tl.max(tl.where(branch, row, -1), 0) - first_owner + 1, 1)
    return shared_reach, shared_last, first_late, first_owner, owners


@triton.jit
def _attend_split(
    split, splits, pairs, context, scale, PAGE: tl.constexpr, DIM: tl.constexpr, OPERAND: tl.constexpr,
    BLOCK_N: tl.constexpr, WINDOW: tl.constexpr, MAX_ONLY: tl.constexpr,
):  # fmt: skip
    """Returns each pair's largest score in a split, its sum of weights, and its weighted sum of values.

    A block is loaded once for all the pairs that find it in pages. From the first fork on, blocks differ
    between branches, so each is loaded again for every branch row, its `owner`, and hidden from the others.
    Either way a key stands at the same place in the same product, which keeps the bits equal.
    """
    q, row, position, last, passes = pairs
    shared_reach, shared_last, first_late, first_owner, owners = passes
    keys, values, positions, table, offset, forks, scratch_slots, scratch_stride = context
    shared_steps = ((shared_last + BLOCK_N) // BLOCK_N - split + splits - 1) // splits
    early = (first_late - split + splits - 1) // splits
    if WINDOW > 0:
        earliest = tl.maximum(tl.min(tl.where(position >= 0, position, NO_POSITION), 0) + 1 - WINDOW, 0)
        skipped = (earliest // BLOCK_N - split + splits - 1) // splits
        shared_steps, early = tl.maximum(shared_steps - skipped, 0), tl.maximum(early, skipped)
    else:
        earliest, skipped = 0, 0
    late_blocks = (last // BLOCK_N - split + splits) // splits - early
    d = tl.arange(0, q.shape[1])[None, :]
    score_max = tl.full((q.shape[0],), FLOOR, tl.float32)
    exp_sum = tl.full((q.shape[0],), 0, tl.float32)
    total = tl.full(q.shape, 0, tl.float32)
    for step in range(shared_steps + late_blocks * owners):
        shared = step < shared_steps
        late = tl.maximum(step - shared_steps, 0)
        owner = first_owner + late % owners
        block = tl.where(shared, skipped + step, early + late // owners) * splits + split
        key = block * BLOCK_N + tl.arange(0, BLOCK_N)
        owner_start = tl.load(positions + owner, mask=step >= shared_steps, other=-1)
        fork = tl.load(forks + owner, mask=step >= shared_steps, other=NO_POSITION)
        is_branch = (owner_start >= 0) & (fork <= owner_start + offset)
        end = tl.where(shared, shared_last, tl.where(is_branch, owner_start + offset, -1))
        clamped = tl.minimum(key, end)  # the pipeline would keep a mask for each key in registers
        if WINDOW > 0:
            clamped = tl.maximum(clamped, earliest)
        slot = slot_of(clamped, end >= earliest, owner, fork, table, scratch_slots, scratch_stride, PAGE)
        place = slot[:, None] * DIM + d
        present = (key <= end)[:, None] & (d < DIM)
        if WINDOW > 0:
            present &= (key >= earliest)[:, None]
        k = tl.load(keys + place, mask=present, other=0.0)
        if not MAX_ONLY:
            v = tl.load(values + place, mask=present, other=0.0)

        scores = dot(q, tl.trans(k), tl.full((q.shape[0], BLOCK_N), 0, tl.float32), OPERAND) * scale
        reach = tl.where(shared, shared_reach, tl.where(row == owner, end, -1))
        scores = tl.where(key[None, :] <= reach[:, None], scores, NEG_INF)
        if WINDOW > 0:
            scores = tl.where(position[:, None] - key[None, :] < WINDOW, scores, NEG_INF)
        new_max = tl.maximum(score_max, tl.max(scores, 1))
        if not MAX_ONLY:
            rescale = tl.exp2(score_max - new_max)
            weights = tl.exp2(scores - new_max[:, None])
            exp_sum = exp_sum * rescale + tl.sum(weights, 1)
            total = dot(convert(weights, OPERAND), v, total * rescale[:, None], OPERAND)
        score_max = new_max
    return score_max, exp_sum, total


@kernel
def attend(
    queries, keys, values, sums, row_max, row_sum, arrivals, out, scale, heads, kv_heads, query_stride,
    head_stride, out_stride, positions, starts, packed, request_count, width, block_tables, offset, pages,
    forks, scratch_slots, scratch_stride, PAGE: tl.constexpr, DIM: tl.constexpr, OPERAND: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, SPLITS: tl.constexpr,
    WINDOW: tl.constexpr, MERGE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Attends for BLOCK_M (row, head) pairs that share a request and a KV head: to one split, or to all."""
    start_kernel(PDL)
    group = heads // kv_heads
    request, first_row, end_row, first_pair = _find_tile(starts, packed, request_count, width, group, BLOCK_M)
    kv_head, split = tl.program_id(1), tl.program_id(2)
    pair = first_pair + tl.arange(0, BLOCK_M)
    row, head = first_row + pair // group, kv_head * group + pair % group
    exists = row < end_row
    start = tl.load(positions + row, mask=exists, other=-1)
    live = start >= 0
    position = tl.where(live, start + offset, -1)
    last = tl.max(position, 0)
    used = tl.minimum((last + BLOCK_N) // BLOCK_N, SPLITS)
    d = tl.arange(0, BLOCK_D)[None, :]
    where = out + row.to(tl.int64) * out_stride + head * DIM
    if split < used:
        source = queries + row.to(tl.int64)[:, None] * query_stride + head[:, None] * DIM + d
        q = tl.load(source, mask=live[:, None] & (d < DIM), other=0.0)
        pairs = q, row, position, last, _plan_passes(row, position, last, forks, scratch_stride, BLOCK_N)
        pool, table = kv_head.to(tl.int64) * head_stride, block_tables + request * pages
        context = keys + pool, values + pool, positions, table, offset, forks, scratch_slots, scratch_stride
        if MERGE == _ONE_PROGRAM:
            # A split's weight needs the largest score of all, so that is found first.
            top, _, _ = _attend_split(0, 1, pairs, context, scale, PAGE, DIM, OPERAND, BLOCK_N, WINDOW, True)
            whole, merged = no_splits(BLOCK_M, BLOCK_D, SPLITS)
            for each in range(used):
                score_max, exp_sum, total = _attend_split(
                    each, SPLITS, pairs, context, scale, PAGE, DIM, OPERAND, BLOCK_N, WINDOW, False
                )
                total = tl.where((each * BLOCK_N <= position)[:, None], total, 0.0)
                whole, merged = add_split(whole, merged, each, score_max - top, exp_sum, total)
            store_merged(whole, merged, where, exists, DIM)
        else:
            score_max, exp_sum, total = _attend_split(
                split, SPLITS, pairs, context, scale, PAGE, DIM, OPERAND, BLOCK_N, WINDOW, False
            )
            part = (row.to(tl.int64) * heads + head) * SPLITS
            tl.store(row_max + part + split, score_max, mask=live)
            tl.store(row_sum + part + split, exp_sum, mask=live)
            tl.store(sums + (part + split)[:, None] * DIM + d, total, mask=live[:, None] & (d < DIM))
            if MERGE == _LAST_PROGRAM:  # noqa: SIM102 (the first condition is settled when compiling)
                if arrives_last(arrivals + tl.program_id(0) * kv_heads + kv_head, used):
                    stored = sums, row_max, row_sum
                    merge_stored(stored, part, position, used, where, exists, DIM, BLOCK_N, BLOCK_D, SPLITS)
    elif split == 0:  # every pair is padding
        zeros = tl.full((BLOCK_M, BLOCK_D), 0, out.dtype.element_ty)
        tl.store(where[:, None] + d, zeros, mask=exists[:, None] & (d < DIM))
