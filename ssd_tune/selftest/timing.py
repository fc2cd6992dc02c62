"""Whole steps to time: a request's context, and the median time of steps that take turns."""

import statistics
from collections.abc import Callable

from ssd_kernels.backend import Backend
from ssd_kernels.profiling.timing import time_step
from ssd_kernels.settings import pack_settings
from ssd_runtime.spec import Capacity
from ssd_runtime.steps.segment import Segment

PREFILL_ROWS = 1024
TIMED_CAPACITY = Capacity(max_batch=1, max_context=PREFILL_ROWS, kv_pages=64, prefill_chunk=PREFILL_ROWS)


def segment(start: int, count: int) -> Segment:
    tokens = [1 + position % 400 for position in range(start, start + count)]
    return Segment(tokens, start, range(TIMED_CAPACITY.kv_pages), pack_settings())


def median_seconds(backend: Backend, *steps: Callable[[], object], rounds: int = 21) -> list[float]:
    """Returns each step's median wall time, with its copies to and from the device. The steps alternate."""
    timings = [[time_step(backend, step) for step in steps] for _ in range(rounds)]
    return [statistics.median(seconds) for seconds in zip(*timings, strict=True)]
