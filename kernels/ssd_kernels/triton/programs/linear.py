# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""Linear layers for few rows."""

import triton
import triton.language as tl

from ssd_kernels.triton.programs.language import convert, dot, kernel


@triton.jit
def _finish(total, scale, bias, out, rows, columns, out_stride, GATED: tl.constexpr):
    """Applies scale, bias and SwiGLU, and stores the result. A gated weight's rows alternate: gate, up."""
    BLOCK_M: tl.constexpr = total.shape[0]
    BLOCK_N: tl.constexpr = total.shape[1]
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    if scale is not None:
        total *= tl.load(scale + column, mask=column < columns, other=0.0)[None, :]
    if bias is not None:
        total += tl.load(bias + column, mask=column < columns, other=0.0)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(total, (BLOCK_M, BLOCK_N // 2, 2)))
        total = gate / (1 + tl.exp(-gate)) * up
        column = tl.program_id(1) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        columns = columns // 2
    where = out + row.to(tl.int64)[:, None] * out_stride + column[None, :]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(where, convert(total, out.dtype.element_ty), mask=inside)


@kernel
def linear(
    x, weight, scale, bias, out, partials, arrivals, rows, inputs, columns, x_stride, out_stride, span,
    splits, GATED: tl.constexpr, ACTIVATION: tl.constexpr, OPERAND: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Sums `span` inputs in each program, for a block of rows and weight rows ("columns" of the result).

    The weights are the left operand, so that they fill the 64-row side of the matrix instruction and every
    row count uses the same kind of instruction. Whichever split of a block ends last adds all of them in
    split order, so the result does not depend on timing.
    """
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    begin = tl.program_id(2) * span
    length = tl.minimum(span, inputs - begin)
    k = tl.arange(0, BLOCK_K)
    weights = weight + column.to(tl.int64)[:, None] * inputs + (begin + k)[None, :]
    values = x + row.to(tl.int64)[None, :] * x_stride + (begin + k)[:, None]
    sums = tl.full((BLOCK_N, BLOCK_M), 0, tl.float32)
    for done in range(0, length, BLOCK_K):
        left = k < length - done
        w = tl.load(weights + done, mask=(column < columns)[:, None] & left[None, :], other=0)
        a = tl.load(values + done, mask=left[:, None] & (row < rows)[None, :], other=0.0)
        if x.dtype.element_ty != ACTIVATION:
            a = convert(a, ACTIVATION)
        sums = dot(w, a, sums, OPERAND)
    total = tl.trans(sums)

    last = splits == 1
    if splits > 1:
        inside = (row < rows)[:, None] & (column < columns)[None, :]
        place = row[:, None] * columns + column[None, :]
        plane = rows.to(tl.int64) * columns
        tl.store(partials + tl.program_id(2) * plane + place, total, mask=inside)
        tl.debug_barrier()  # one thread announces the stores of all
        counter = arrivals + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == splits - 1
        if last:
            tl.store(counter, 0)
            total = tl.full((BLOCK_M, BLOCK_N), 0, tl.float32)
            # The whole step waits for this program, so a small tile has several loads in flight.
            AT_ONCE: tl.constexpr = 4 if BLOCK_M * BLOCK_N <= 2048 else 1
            for first in range(0, splits, AT_ONCE):
                for ahead in tl.static_range(AT_ONCE):
                    wanted = inside & (row < tl.where(first + ahead < splits, rows, 0))[:, None]
                    source = partials + (first + ahead) * plane + place
                    total += tl.load(source, mask=wanted, other=0.0, cache_modifier=".cg")
    if last:
        _finish(total, scale, bias, out, rows, columns, out_stride, GATED)


@kernel
def epilogue(
    sums, bias, out, rows, columns, out_stride, GATED: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Finishes a product that cuBLAS left in `sums`."""
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    total = tl.load(sums + row.to(tl.int64)[:, None] * columns + column[None, :], mask=inside, other=0.0)
    _finish(total, None, bias, out, rows, columns, out_stride, GATED)
