# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""A mixture of experts: routing, the experts' products and their weighted sum. See `Routing`."""

import triton
import triton.language as tl

from ssd_kernels.triton.programs.language import NEG_INF, kernel
from ssd_kernels.triton.programs.linear import product, scaled, store_rows
from ssd_kernels.triton.programs.ordering import await_previous, start_kernel

_HIGHEST, _LOWEST = tl.constexpr(2**31 - 1), tl.constexpr(1 - 2**31)  # no number's key is either


@triton.jit
def _keys(logits):
    """Returns int32 keys in the order of the logits. NaN comes highest, and both zeros are equal."""
    bits = logits.to(tl.int32, bitcast=True)
    size = bits & _HIGHEST
    return tl.where(logits != logits, _HIGHEST, tl.where(bits < 0, -size, size))


@kernel
def choose_experts(
    logits, positions, experts, weights, logits_stride, EXPERTS: tl.constexpr, ACTIVE: tl.constexpr,
    NORMALISE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_kernel(PDL)
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    live = tl.load(positions + row) >= 0
    values = tl.load(logits + row * logits_stride + expert, mask=expert < EXPERTS, other=NEG_INF)
    keys, rank = _keys(values), tl.full((BLOCK,), -1, tl.int32)
    for turn in range(ACTIVE):
        best = expert == tl.min(tl.where(keys == tl.max(keys, 0), expert, BLOCK), 0)
        keys, rank = tl.where(best, _LOWEST, keys), tl.where(best, turn, rank)
    shares = tl.exp(values - tl.max(values, 0))
    shares /= tl.sum(tl.where(rank >= 0, shares, 0.0) if NORMALISE else shares, 0)
    tl.store(experts + row * ACTIVE + rank, tl.where(live, expert, -1), mask=rank >= 0)
    tl.store(weights + row * ACTIVE + rank, tl.where(live, shares, 0.0), mask=rank >= 0)


@kernel
def sort_choices(experts, choices, starts, rows, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """Lists one expert's choices, of `rows` in all, after those of the experts below it."""
    start_kernel(PDL)
    own, i = tl.program_id(0), tl.arange(0, BLOCK)
    below = tl.full((BLOCK,), 0, tl.int32)
    for first in range(0, rows, BLOCK):
        chosen = tl.load(experts + first + i, mask=first + i < rows, other=-1)
        below += ((chosen >= 0) & (chosen < own)).to(tl.int32)
    end = tl.sum(below, 0)
    tl.store(starts + own, end)
    for first in range(0, rows, BLOCK):
        found = (tl.load(experts + first + i, mask=first + i < rows, other=-1) == own).to(tl.int32)
        tl.store(choices + end + tl.cumsum(found, 0) - 1, first + i, mask=found != 0)
        end += tl.sum(found, 0)


@triton.jit
def _find_block(starts, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr):
    """Returns this program's expert, and how many of its choices come before the program's.

    Each expert's choices fill blocks of their own, in the experts' order. A spare program gets no expert
    below EXPERTS.
    """
    each = tl.arange(0, BLOCK_E)
    counts = tl.load(starts + tl.minimum(each + 1, EXPERTS)) - tl.load(starts + tl.minimum(each, EXPERTS))
    blocks = (counts + BLOCK_M - 1) // BLOCK_M
    passed = tl.cumsum(blocks, 0) <= tl.program_id(0)
    first_block = tl.sum(tl.where(passed, blocks, 0), 0)
    return tl.sum(passed.to(tl.int32), 0), (tl.program_id(0) - first_block) * BLOCK_M


@kernel
def expert_linear(
    x, weight, scale, zeros, out, partials, arrivals, choices, starts, rows, inputs, columns, x_stride,
    out_stride, weight_stride, scale_stride, span, splits, EXPERTS: tl.constexpr, ACTIVE: tl.constexpr,
    GATE: tl.constexpr, VALUES: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    ACTIVATION: tl.constexpr, OPERAND: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SERIAL: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Does `linear` for a block of one expert's choices."""
    await_previous(PDL)  # it may have chosen the weights
    expert, before = _find_block(starts, EXPERTS, BLOCK_E, BLOCK_M)
    if expert < EXPERTS:
        row, end = tl.load(starts + expert) + before + tl.arange(0, BLOCK_M), tl.load(starts + expert + 1)
        choice = tl.load(choices + row, mask=row < end, other=0)
        x_row = choice if GATE is None else choice // ACTIVE
        line, wide = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), expert.to(tl.int64)
        own_scale = None if scale is None else scale + wide * scale_stride
        own_zeros = None if zeros is None else zeros + wide * scale_stride
        total, last = product(
            x, weight + wide * weight_stride, own_scale, own_zeros, partials, arrivals, line,
            (row, x_row, end), rows, inputs, columns, x_stride, span, splits, VALUES, GROUP, RUN,
            ACTIVATION, OPERAND, BLOCK_K, SERIAL, 0, PDL,
        )  # fmt: skip
        if last:
            total = scaled(total, own_scale, line, columns, GROUP)
            store_rows(total, out, choice, row < end, columns, out_stride, GATE)


@kernel
def sum_experts(
    products, experts, weights, out, hidden, products_stride, out_stride, ACTIVE: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_kernel(PDL)
    row = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = tl.load(experts + row * ACTIVE) >= 0
    total = tl.full((BLOCK,), 0, tl.float32)
    for turn in tl.static_range(ACTIVE):
        choice = row * ACTIVE + turn
        total += tl.load(weights + choice) * tl.load(products + choice * products_stride + i, mask=i < hidden)
    tl.store(out + row * out_stride + i, tl.where(live, total, 0.0), mask=i < hidden)
