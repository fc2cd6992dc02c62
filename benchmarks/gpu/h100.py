"""Predicts a step's time on H100s from its ops. docs/gpu-step.md gives each constant's source."""

from collections.abc import Sequence
from itertools import pairwise

from benchmarks.gpu.counting import Op

MICROSECOND = 1e-6
BANDWIDTH = 2.8e12
PRODUCT_RATE, ATTENTION_RATE = 500e12, 70e12
BOUNDARY = 1.6
"""The µs between two kernels that a dependent launch saves, and so does fusing them."""
PRODUCT, NORM, ROPE, ATTEND, MERGE, OTHER = 4.5, 5.5, 3.5, 6.0, 3.0, 3.5
"""The µs that an op takes besides moving bytes, with its boundary."""
ONE_SHOT, LINK_BANDWIDTH = 4.8, 300e9
NCCL_SMALL = {4: (8.5, 130e9), 8: (12.5, 130e9)}
NCCL_LARGE = (24.0, 295e9)
"""Each is µs and bytes a second. NCCL takes the quicker of its two protocols."""
HOST, DRAFT_EXCHANGE = 400.0, 200.0

_FIXED = {
    "linear": PRODUCT,
    "linear_rope": PRODUCT + ROPE - BOUNDARY,
    "expert_linear": PRODUCT,
    "rope_write": ROPE,
    "attend": ATTEND + MERGE - BOUNDARY,
    "merge_splits": BOUNDARY,  # its work is counted with `attend`, whichever kernel does it
    "add_rms_norm": NORM,
    "reduce_rms_norm": ONE_SHOT + NORM - BOUNDARY,
}


def device_seconds(ops: Sequence[Op], ranks: int) -> float:
    overlaps = sum(op.dependent and before.dependent for before, op in pairwise(ops))
    return sum(_seconds(op, ranks) for op in ops) - overlaps * BOUNDARY * MICROSECOND


def _seconds(op: Op, ranks: int) -> float:
    if op.name == "collective":
        protocols = (
            fixed * MICROSECOND + op.received / rate for fixed, rate in (NCCL_SMALL[ranks], NCCL_LARGE)
        )
        return min(protocols)
    rate = ATTENTION_RATE if op.name == "attend" else PRODUCT_RATE
    work = max((op.weights + op.other) / BANDWIDTH, op.operations / rate)
    moving = 2 * op.spilled / BANDWIDTH + op.received / LINK_BANDWIDTH
    return _FIXED.get(op.name, OTHER) * MICROSECOND + work + moving
