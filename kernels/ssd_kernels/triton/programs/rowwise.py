# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""Embedding, RoPE and the KV write, the token history and slot copies: kernels that treat each row alone."""

import triton.language as tl

from ssd_kernels.triton.programs.language import convert, fork_of, kernel, request_of, slot_of
from ssd_kernels.triton.programs.ordering import start_kernel
from ssd_kernels.triton.programs.widening import exact_weights


@kernel
def embed(
    weight, scale, zeros, tokens, out, factor, first_token, table_rows, hidden, out_stride,
    VALUES: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_kernel(PDL)
    row = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wanted = tl.load(tokens + row).to(tl.int64) - first_token
    held = (wanted >= 0) & (wanted < table_rows)
    if VALUES is None:
        values = tl.load(weight + wanted * hidden + i, mask=i < tl.where(held, hidden, 0), other=0)
    else:
        line, k = tl.where(held, wanted, 0), tl.minimum(i, hidden - 1)
        values = exact_weights(weight, scale, zeros, line, k, table_rows, VALUES, GROUP, RUN)
        if GROUP == 0:
            values *= tl.load(scale + line)
        values = tl.where(held, values, 0.0)
    if factor is not None:
        values = values.to(tl.float32) * factor
    tl.store(out + row * out_stride + i, values.to(tl.float32), mask=i < hidden)


@kernel
def rope_write(
    qkv, rope, keys, values, query_weight, key_weight, eps, heads, kv_heads, qkv_stride, head_stride,
    positions, requests, packed, width, block_tables, offset, pages, forks, scratch_slots, scratch_stride,
    PAGE: tl.constexpr, HALF: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Rotates a row's queries and keys, and stores its KV. Heads run queries, keys, values, as in `qkv`."""
    start_kernel(PDL)
    row = tl.program_id(0)
    start = tl.load(positions + row)
    if start >= 0:
        position = start + offset
        table = block_tables + request_of(row, True, requests, packed, width) * pages
        fork = fork_of(row, True, forks, scratch_stride)
        slot = slot_of(position, True, row, fork, table, scratch_slots, scratch_stride, PAGE)
        head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
        i = tl.arange(0, BLOCK_HALF)[None, :]
        inside = (head < heads + 2 * kv_heads) & (i < HALF)
        is_query, is_value = head < heads, head >= heads + kv_heads
        source = qkv + row.to(tl.int64) * qkv_stride + head * (2 * HALF) + i
        raw_low = tl.load(source, mask=inside, other=0.0).to(tl.float32)
        raw_high = tl.load(source + HALF, mask=inside, other=0.0).to(tl.float32)
        low, high = raw_low, raw_high
        if query_weight is not None:
            inverse = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
            low *= inverse * tl.where(
                is_query, tl.load(query_weight + i, mask=i < HALF), tl.load(key_weight + i, mask=i < HALF)
            )
            high *= inverse * tl.where(
                is_query,
                tl.load(query_weight + HALF + i, mask=i < HALF),
                tl.load(key_weight + HALF + i, mask=i < HALF),
            )
        angles = rope + position.to(tl.int64) * (2 * HALF) + i
        cos, sin = tl.load(angles, mask=i < HALF), tl.load(angles + HALF, mask=i < HALF)
        new_low = tl.where(is_value, raw_low, low * cos - high * sin)
        new_high = tl.where(is_value, raw_high, high * cos + low * sin)

        tl.debug_barrier()  # queries are rotated in place
        tl.store(source, convert(new_low, qkv.dtype.element_ty), mask=inside & is_query)
        tl.store(source + HALF, convert(new_high, qkv.dtype.element_ty), mask=inside & is_query)
        kv_head = head - tl.where(is_value, heads + kv_heads, heads)
        place = kv_head.to(tl.int64) * head_stride + slot * (2 * HALF) + i
        kept_low = convert(new_low, keys.dtype.element_ty)
        kept_high = convert(new_high, keys.dtype.element_ty)
        tl.store(keys + place, kept_low, mask=inside & ~is_query & ~is_value)
        tl.store(keys + place + HALF, kept_high, mask=inside & ~is_query & ~is_value)
        tl.store(values + place, kept_low, mask=inside & is_value)
        tl.store(values + place + HALF, kept_high, mask=inside & is_value)


@kernel
def record_tokens(
    tokens, history, rows, positions, requests, packed, width, block_tables, offset, pages, forks,
    scratch_slots, scratch_stride, PAGE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_kernel(PDL)
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    start = tl.load(positions + row, mask=row < rows, other=-1)
    table = block_tables + request_of(row, row < rows, requests, packed, width) * pages
    fork = fork_of(row, row < rows, forks, scratch_stride)
    slot = slot_of(start + offset, start >= 0, row, fork, table, scratch_slots, scratch_stride, PAGE)
    tl.store(history + slot, tl.load(tokens + row, mask=start >= 0), mask=start >= 0)


@kernel
def copy_slots(
    storage, history, sources, destinations, planes, slots, DIM: tl.constexpr, BLOCK_PLANES: tl.constexpr,
    BLOCK_D: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Copies one slot in BLOCK_PLANES planes. The program of the first planes copies its token too."""
    start_kernel(PDL)
    source, destination = tl.load(sources + tl.program_id(0)), tl.load(destinations + tl.program_id(0))
    if source >= 0:
        plane = (tl.program_id(1) * BLOCK_PLANES + tl.arange(0, BLOCK_PLANES))[:, None]
        d = tl.arange(0, BLOCK_D)[None, :]
        first, inside = plane.to(tl.int64) * slots, (plane < planes) & (d < DIM)
        held = tl.load(storage + (first + source) * DIM + d, mask=inside)
        tl.store(storage + (first + destination) * DIM + d, held, mask=inside)
        if tl.program_id(1) == 0:
            tl.store(history + destination, tl.load(history + source))
