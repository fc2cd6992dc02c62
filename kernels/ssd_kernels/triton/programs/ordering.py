# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs
"""How a program waits for others: those of the kernel before, of its own kernel, and of other GPUs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ssd_kernels.triton.programs.language import INTERPRETED


@triton.jit
def await_previous(PDL: tl.constexpr):
    """Waits until the kernel before has ended, and its stores can be seen.

    Under programmatic dependent launch a kernel starts early. Every program must wait before it touches
    anything but weights, also if it has no work: the next kernel waits for this one alone.
    """
    if PDL:
        gdc_wait()


@triton.jit
def launch_next(PDL: tl.constexpr):
    """Lets the next kernel start, once every program has called this or ended."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def start_kernel(PDL: tl.constexpr):
    """Opens a short kernel, beside which the next one may start."""
    await_previous(PDL)
    launch_next(PDL)


@triton.jit
def arrives_last(counter, programs):
    """Returns whether the other `programs - 1` have arrived. Their stores are then visible to `.cg` loads."""
    tl.debug_barrier()  # one thread announces the stores of all
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.store(counter, 0, mask=last)
    return last


# Triton's atomics would do for these two, but GPUs on PCIe have no atomics between them.


@triton.jit
def store_release(place, value, mask):
    """Stores int32 values, so that a GPU which reads one also sees all that came before it."""
    if INTERPRETED:
        tl.store(place, value, mask=mask)
    else:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.release.sys.global.b32 [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r,r", [place, value, mask.to(tl.int32)], dtype=tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def load_acquire(place, mask):
    """Loads int32 values that `store_release` wrote. Those outside the mask are 0."""
    if INTERPRETED:
        return tl.load(place, mask=mask, other=0)
    else:
        return tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b32 $0, 0; @p ld.acquire.sys.global.b32 $0, [$1]; }",
            "=&r,l,r", [place, mask.to(tl.int32)], dtype=tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
