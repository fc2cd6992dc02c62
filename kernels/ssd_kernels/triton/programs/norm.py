# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""The residual add with RMSNorm, on partial sums that lie in this GPU's memory or in every rank's."""

import triton
import triton.language as tl

from ssd_kernels.peers import MOST_RANKS, SLOTS
from ssd_kernels.triton.programs.language import convert, kernel
from ssd_kernels.triton.programs.ordering import arrives_last, load_acquire, start_kernel, store_release

_COUNTS, _SLOTS = tl.constexpr(MOST_RANKS), tl.constexpr(SLOTS)
_POLLS = tl.constexpr(64)  # for each read of the stop word, which crosses PCIe


@triton.jit
def _normalised(total, weight, eps, hidden):
    i = tl.arange(0, total.shape[0])
    weights = tl.load(weight + i, mask=i < hidden, other=0.0)
    return total * tl.rsqrt(tl.sum(total * total, 0) / hidden + eps) * weights


@triton.jit
def _normalise(total, weight, out, eps, hidden):
    i, normal = tl.arange(0, total.shape[0]), _normalised(total, weight, eps, hidden)
    tl.store(out + i, convert(normal, out.dtype.element_ty), mask=i < hidden)


@triton.jit
def _old_residual(line, i, first, hidden):
    return tl.load(line + i, mask=i < tl.where(first == 0, hidden, 0), other=0.0)


@triton.jit
def _overwrite(line, i, total, hidden):
    tl.debug_barrier()  # in a short row several threads read the element that one of them overwrites
    tl.store(line + i, total, mask=i < hidden)


@kernel
def add_rms_norm(
    parts, residual, weight, post_norm, out, part_count, first, eps, hidden, residual_stride, out_stride,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_kernel(PDL)
    row = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, BLOCK)
    inside, line = i < hidden, residual + row * residual_stride
    old = _old_residual(line, i, first, hidden)
    total = old if post_norm is None else tl.full((BLOCK,), 0, tl.float32)
    total += tl.load(parts + row * hidden + i, mask=i < tl.where(part_count > 0, hidden, 0), other=0.0)
    for part in range(1, part_count):
        total += tl.load(parts + (part * tl.num_programs(0) + row) * hidden + i, mask=inside, other=0.0)
    if post_norm is not None:
        total = old + _normalised(total, post_norm, eps, hidden)
    _overwrite(line, i, total, hidden)
    _normalise(total, weight, out + row * out_stride, eps, hidden)


@triton.jit
def _await_ranks(header, addresses, stop, rank, slot, RANKS: tl.constexpr, THREADS: tl.constexpr):
    """Tells every rank that this one's part is written, and waits until each has said the same.

    A flag holds the number of the latest reduction that its rank has reached. Every program sets it, so that
    none waits for a program that has not been scheduled.
    """
    peer = tl.arange(0, THREADS)  # one element a thread, or several threads would repeat each store
    exists = peer < RANKS
    ended = tl.load(header + _COUNTS + slot)
    flags = tl.load(addresses + peer, mask=exists, other=0).to(tl.pointer_type(tl.int32)) + rank
    store_release(flags, ended + 1, exists)
    # The next reduction has another slot, so no program reads a count while it is written.
    tl.store(header + _COUNTS + peer, ended + 1, mask=(peer < _SLOTS) & (peer != slot))
    behind, polls = 1, 0
    while behind > 0:
        polls += 1
        late = exists & (load_acquire(header + peer, exists) == ended)
        asks = peer < tl.where(polls % _POLLS.value == 0, RANKS, 0)
        stopped = tl.load(stop + 0 * peer, mask=asks, other=0, volatile=True)
        behind = tl.max((late & (stopped == 0)).to(tl.int32), 0)
    tl.debug_barrier()  # a few threads have acquired for all


@kernel
def reduce_rms_norm(
    header, addresses, stop, arrivals, residual, weight, post_norm, sums, out, rank, slot, part_offset, first,
    eps, hidden, residual_stride, out_stride, RANKS: tl.constexpr, THREADS: tl.constexpr, CHUNK: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Adds a chunk of every rank's row to the residual. The row's last program to end normalises it.

    With `post_norm`, the chunks are added up in `sums`, and that program updates the residual.
    """
    start_kernel(PDL)
    _await_ranks(header, addresses, stop, rank, slot, RANKS, THREADS)
    row = tl.program_id(0).to(tl.int64)
    line = residual + row * residual_stride
    i = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    if post_norm is None:
        summed, total = line, _old_residual(line, i, first, hidden)
    else:
        summed, total = sums + row * hidden, tl.full((CHUNK,), 0, tl.float32)
    for peer in tl.static_range(RANKS):
        block = tl.multiple_of(tl.load(addresses + peer).to(tl.pointer_type(tl.float32)), 16)
        part = block + part_offset + row * hidden
        total += tl.load(part + i, mask=i < hidden, other=0.0, cache_modifier=".cg")
    _overwrite(summed, i, total, hidden)
    if arrives_last(arrivals + row, tl.num_programs(1)):
        j = tl.arange(0, BLOCK)
        whole = tl.load(summed + j, mask=j < hidden, other=0.0, cache_modifier=".cg")
        if post_norm is not None:
            whole = _old_residual(line, j, first, hidden) + _normalised(whole, post_norm, eps, hidden)
            _overwrite(line, j, whole, hidden)
        _normalise(whole, weight, out + row * out_stride, eps, hidden)
