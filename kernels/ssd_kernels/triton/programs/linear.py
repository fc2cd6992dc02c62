# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""Linear layers, with the ops that follow them fused in: a gate, or RoPE and the KV write."""

import math

import triton
import triton.language as tl

from ssd_kernels.triton.programs.language import (
    INTERPRETED,
    convert,
    dot,
    fork_of,
    kernel,
    request_of,
    slot_of,
)
from ssd_kernels.triton.programs.ordering import arrives_last, await_previous, launch_next, start_kernel
from ssd_kernels.triton.programs.widening import as_loaded, exact_weights, operand_weights

_FETCH_BYTES = tl.constexpr(64)
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def _prefetch(weight, line, start, length, inputs, columns, VALUES: tl.constexpr, BYTES: tl.constexpr):
    """Starts to bring the first BYTES of each line's `length` weights into L2."""
    if not INTERPRETED and BYTES > 0:
        fetch = tl.arange(0, BYTES // _FETCH_BYTES)[None, :]
        if VALUES is None:
            STEP: tl.constexpr = 8 * _FETCH_BYTES // weight.dtype.element_ty.primitive_bitwidth
            lines = weight + line.to(tl.int64) * inputs + start
            places = lines[:, None] + tl.minimum(fetch * STEP, length - 1)
        else:  # a fetch holds a chunk of four lines, so they take turns
            CHUNK: tl.constexpr = 32 if VALUES == "int4" else 16
            chunk = tl.minimum(start // CHUNK + 4 * fetch + line[:, None] % 4, (start + length - 1) // CHUNK)
            places = weight + (chunk.to(tl.int64) * columns + line[:, None]) * 4
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [places], dtype=tl.int32, is_pure=False, pack=1
        )


@triton.jit
def _sum_span(
    weight, scale, zeros, line, values, live, start, length, inputs, columns, VALUES: tl.constexpr,
    GROUP: tl.constexpr, RUN: tl.constexpr, ACTIVATION: tl.constexpr, OPERAND: tl.constexpr,
    BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Returns [weight rows, rows]: the products of each `line` and `values`, over `length` inputs.

    The weights are the left operand, so that they fill the 64-row side of the matrix instruction and every
    row count uses the same kind of instruction.
    """
    live_lines, live_values = live
    k, end = tl.arange(0, BLOCK_K), start + length
    weights = (weight + line.to(tl.int64) * inputs + start)[:, None] + k[None, :]
    activations = (values + start)[None, :] + k[:, None]
    loaded_line = as_loaded(weight, line[None, :]) if GROUP > 0 else None
    sums = tl.full((line.shape[0], values.shape[0]), 0, tl.float32)
    NARROW: tl.constexpr = tl.float16 if OPERAND.is_fp32() else OPERAND  # holds any 8-bit value exactly
    for done in range(0, length, BLOCK_K):
        left = k < length - done
        if VALUES is None:
            w = tl.load(weights + done, mask=live_lines[:, None] & left[None, :], other=0)
        elif OPERAND.is_fp32() and (GROUP > 0 or VALUES == "int4"):
            wanted = tl.minimum(start + done + k, end - 1)[None, :]
            w = exact_weights(weight, scale, zeros, line[:, None], wanted, columns, VALUES, GROUP, RUN)
        else:
            w = operand_weights(
                weight, scale, zeros, line, loaded_line, start + done, end, columns, VALUES, GROUP, RUN,
                NARROW, BLOCK_K,
            )  # fmt: skip
        a = tl.load(activations + done, mask=left[:, None] & live_values[None, :], other=0.0)
        if values.dtype.element_ty != ACTIVATION:
            a = convert(a, ACTIVATION)
        sums = dot(w, a, sums, OPERAND)
        if not INTERPRETED and VALUES is not None:
            # Widened weights stay in registers, which Hopper's next turn would overwrite while the product
            # still reads them. A use of the sums makes the compiler wait for it.
            sums = tl.inline_asm_elementwise(
                "mov.b32 $0, $1;", "=r,r", [sums], tl.float32, is_pure=True, pack=1
            )
    return sums


@triton.jit
def product(
    x, weight, scale, zeros, partials, arrivals, line, block, rows, inputs, columns, x_stride, span, splits,
    VALUES: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, ACTIVATION: tl.constexpr,
    OPERAND: tl.constexpr, BLOCK_K: tl.constexpr, SERIAL: tl.constexpr, PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Returns a block of rows times the weight rows `line`, and whether this program holds the whole sum.

    `block` holds the rows' numbers among all `rows`, their rows of `x`, and the number at which they end.
    Each split sums `span` inputs from zero, and the splits are added in order: by the one program that runs
    them all if SERIAL, and otherwise by whichever of their programs ends last. The bits are the same.
    """
    row, x_row, end = block
    BLOCK_M: tl.constexpr = row.shape[0]
    BLOCK_N: tl.constexpr = line.shape[0]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    start, line = tl.program_id(2) * span, tl.minimum(line, columns - 1)
    values = x + x_row.to(tl.int64) * x_stride
    _prefetch(weight, line, start, tl.minimum(span, inputs - start), inputs, columns, VALUES, PREFETCH)
    await_previous(PDL)
    live = column < columns, row < end
    if SERIAL:
        sums = tl.full((BLOCK_N, BLOCK_M), 0, tl.float32)
        for done in range(0, inputs, span):
            sums += _sum_span(
                weight, scale, zeros, line, values, live, done, tl.minimum(span, inputs - done), inputs,
                columns, VALUES, GROUP, RUN, ACTIVATION, OPERAND, BLOCK_K,
            )  # fmt: skip
    else:
        sums = _sum_span(
            weight, scale, zeros, line, values, live, start, tl.minimum(span, inputs - start), inputs,
            columns, VALUES, GROUP, RUN, ACTIVATION, OPERAND, BLOCK_K,
        )  # fmt: skip
    launch_next(PDL)  # any sooner, and these weights would push the next kernel's out of L2
    total = tl.trans(sums)

    last = tl.num_programs(2) == 1
    if not SERIAL and splits > 1:
        inside = (row < end)[:, None] & (column < columns)[None, :]
        place = row[:, None] * columns + column[None, :]
        plane = rows.to(tl.int64) * columns
        tl.store(partials + tl.program_id(2) * plane + place, total, mask=inside)
        last = arrives_last(arrivals + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), splits)
        if last:
            total = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
            # The whole step waits for this program, so a small tile has several loads in flight.
            AT_ONCE: tl.constexpr = 4 if BLOCK_M * BLOCK_N <= 2048 else 1
            for first in range(0, splits, AT_ONCE):
                for ahead in tl.static_range(AT_ONCE):
                    wanted = inside & (row < tl.where(first + ahead < splits, end, 0))[:, None]
                    source = partials + (first + ahead) * plane + place
                    total += tl.load(source, mask=wanted, other=0.0, cache_modifier=".cg")
    return total, last


@triton.jit
def scaled(total, scale, line, columns, GROUP: tl.constexpr):
    """Applies each whole row's scale."""
    if scale is not None and GROUP == 0:
        total *= tl.load(scale + line, mask=line < columns, other=0.0)[None, :]
    return total


@triton.jit
def _with_bias(total, bias, biased, line, columns):
    """One binary serves weights with a bias and without."""
    return total + tl.load(bias + line, mask=line < tl.where(biased != 0, columns, 0), other=0.0)[None, :]


@triton.jit
def store_rows(total, out, row, live, columns, out_stride, GATE: tl.constexpr):
    """Applies the gate, if any, and stores the result. A gated weight's rows alternate: gate, up."""
    BLOCK_M: tl.constexpr = total.shape[0]
    BLOCK_N: tl.constexpr = total.shape[1]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    if GATE is not None:
        gate, up = tl.split(tl.reshape(total, (BLOCK_M, BLOCK_N // 2, 2)))
        # GELU's (1 + tanh(y)) / 2 is the sigmoid of 2y.
        logit = gate if GATE == "silu" else (gate + 0.044715 * gate * gate * gate) * _GELU_SLOPE
        total = gate / (1 + tl.exp(-logit)) * up
        column = tl.program_id(1) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        columns = columns // 2
    where = out + row.to(tl.int64)[:, None] * out_stride + column[None, :]
    inside = live[:, None] & (column < columns)[None, :]
    tl.store(where, convert(total, out.dtype.element_ty), mask=inside)


@kernel
def linear(
    x, weight, scale, zeros, bias, biased, out, partials, arrivals, rows, inputs, columns, x_stride,
    out_stride, span, splits, GATE: tl.constexpr, VALUES: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, ACTIVATION: tl.constexpr, OPERAND: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SERIAL: tl.constexpr, PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    line = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    total, last = product(
        x, weight, scale, zeros, partials, arrivals, line, (row, row, rows), rows, inputs, columns, x_stride,
        span, splits, VALUES, GROUP, RUN, ACTIVATION, OPERAND, BLOCK_K, SERIAL, PREFETCH, PDL,
    )  # fmt: skip
    if last:
        total = _with_bias(scaled(total, scale, line, columns, GROUP), bias, biased, line, columns)
        store_rows(total, out, row, row < rows, columns, out_stride, GATE)


@kernel
def linear_rope(
    x, weight, scale, zeros, bias, biased, out, partials, arrivals, rows, inputs, columns, x_stride,
    out_stride, span, splits, rope, keys, values, heads, kv_heads, head_stride, positions, requests, packed,
    width, block_tables, offset, pages, forks, scratch_slots, scratch_stride, PAGE: tl.constexpr,
    HALF: tl.constexpr, VALUES: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    ACTIVATION: tl.constexpr, OPERAND: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, SERIAL: tl.constexpr, PREFETCH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Does `linear`, then `rope_write`. Weight rows are read in the pairs that RoPE turns together."""
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    line = column // (2 * HALF) * (2 * HALF) + column // 2 % HALF + column % 2 * HALF
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    total, last = product(
        x, weight, scale, zeros, partials, arrivals, line, (row, row, rows), rows, inputs, columns, x_stride,
        span, splits, VALUES, GROUP, RUN, ACTIVATION, OPERAND, BLOCK_K, SERIAL, PREFETCH, PDL,
    )  # fmt: skip
    if last:
        TYPE: tl.constexpr = out.dtype.element_ty
        total = _with_bias(scaled(total, scale, line, columns, GROUP), bias, biased, line, columns)
        rounded = convert(total, TYPE)  # as between two kernels
        low, high = tl.split(tl.reshape(rounded.to(tl.float32), (BLOCK_M, BLOCK_N // 2, 2)))
        start = tl.load(positions + row, mask=row < rows, other=-1)
        pair = (tl.program_id(1) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2))[None, :]
        head, i, live = pair // HALF, pair % HALF, (start >= 0)[:, None]
        is_value = head >= heads + kv_heads
        turns = live & ~is_value
        angles = rope + (start + offset).to(tl.int64)[:, None] * (2 * HALF) + i
        cos, sin = tl.load(angles, mask=turns, other=0.0), tl.load(angles + HALF, mask=turns, other=0.0)
        low, high = (
            tl.where(turns, low * cos - high * sin, low),
            tl.where(turns, high * cos + low * sin, high),
        )

        exists = head < heads + 2 * kv_heads
        where = out + row.to(tl.int64)[:, None] * out_stride + head * (2 * HALF) + i
        tl.store(where, convert(low, TYPE), mask=(row < rows)[:, None] & exists)
        tl.store(where + HALF, convert(high, TYPE), mask=(row < rows)[:, None] & exists)
        table = block_tables + request_of(row, row < rows, requests, packed, width) * pages
        fork = fork_of(row, row < rows, forks, scratch_stride)
        slot = slot_of(start + offset, start >= 0, row, fork, table, scratch_slots, scratch_stride, PAGE)
        kv_head = head - tl.where(is_value, heads + kv_heads, heads)
        pool = tl.where(is_value, values, keys) + kv_head.to(tl.int64) * head_stride
        place, kept = pool + slot[:, None] * (2 * HALF) + i, live & exists & (head >= heads)
        tl.store(place, convert(low, keys.dtype.element_ty), mask=kept)
        tl.store(place + HALF, convert(high, keys.dtype.element_ty), mask=kept)


@kernel
def epilogue(
    sums, bias, biased, out, rows, columns, out_stride, GATE: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Finishes a product that cuBLAS left in `sums`."""
    start_kernel(PDL)
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    total = tl.load(sums + row.to(tl.int64)[:, None] * columns + column[None, :], mask=inside, other=0.0)
    store_rows(
        _with_bias(total, bias, biased, column, columns), out, row, row < rows, columns, out_stride, GATE
    )
