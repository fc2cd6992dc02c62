"""Capture, replay and the thread pool."""

import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import torch

from benchmarks.kernels import OpProfiler
from ssd_kernels.cpu import create
from ssd_kernels.numerics import Numerics
from ssd_kernels.profiling import check_case, layer_cases
from support.cpu_backends import cpu_backend, every_instruction_set

needs_pinning = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="cores cannot be pinned here")


def counting_step(backend, calls=1):
    """Each op adds one to every element of the result, and is large enough to be shared out."""
    total, ones = torch.zeros(40, 1024), torch.ones(1, 40, 1024)

    def step():
        for _ in range(calls):
            backend.add_rms_norm(ones, total, torch.ones(1024), 1e-5, torch.empty(40, 1024))

    return step, total


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


@every_instruction_set
def test_norm_matches_the_reference(instructions):
    for hidden, parts, first in ((1, 1, True), (37, 3, False), (2048, 2, True)):
        case = partial(layer_cases.add_rms_norm, hidden=hidden, parts=parts, first=first, rows=9)
        assert check_case(cpu_backend(instructions), case) < 1e-6


def test_a_step_keeps_its_operands_and_its_torch_calls_in_order():
    backend = cpu_backend()
    add_one, total = counting_step(backend)

    def step(backend=backend):
        add_one()
        backend.call_torch(lambda: total.mul_(10))
        add_one()

    replay = backend.capture(step)
    assert not total.any()
    del backend, step
    gc.collect()
    replay()
    replay()
    assert (total == 121).all()


def test_a_failed_capture_leaves_ops_running_at_once():
    backend = cpu_backend()
    with pytest.raises(ZeroDivisionError):
        backend.capture(lambda: 1 / 0)
    step, total = counting_step(backend)
    step()
    assert (total == 1).all()


def test_every_task_runs_once_with_many_threads_and_several_callers():
    backend = cpu_backend(threads=24)

    def count(_):
        step, total = counting_step(backend, calls=20)
        replay = backend.capture(step)
        for turn in range(15):
            time.sleep(0.003 * (turn % 3 == 0))  # long enough for the workers to fall asleep
            replay()
        return total.unique().tolist()

    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(count, range(3))) == [[300]] * 3


@pytest.mark.parametrize("closed", [True, False])
def test_threads_end_with_the_back_end(closed):
    before = thread_ids()
    backend = cpu_backend(threads=4)
    started = thread_ids() - before
    assert len(started) == 3
    if closed:
        step, total = counting_step(backend)
        backend.close()
        backend.close()
        step()
        assert (total == 1).all()
    else:
        del backend
    deadline = time.monotonic() + 30
    while started & thread_ids() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not started & thread_ids()


@needs_pinning
def test_only_workers_and_a_claimed_thread_are_pinned():
    allowed, before = os.sched_getaffinity(0), thread_ids()
    first, last = min(allowed), max(allowed)
    backend = create(Numerics("cpu"), cores=(first, last), pin=True)
    (worker,) = thread_ids() - before
    counting_step(backend)[0]()
    claimed = []
    thread = threading.Thread(
        target=lambda: (backend.claim_thread(), claimed.append(os.sched_getaffinity(0)))
    )
    thread.start()
    thread.join()
    assert (os.sched_getaffinity(0), os.sched_getaffinity(worker), claimed) == (allowed, {last}, [{first}])


def test_the_benchmark_times_ops_only_on_request():
    backend = cpu_backend()
    profiler = OpProfiler(backend)
    replay = backend.capture(counting_step(backend)[0])
    spent = profiler.profile(replay)
    assert list(spent) == ["add_rms_norm", "total"] and 0 < spent["add_rms_norm"] < spent["total"]
    replay()
    assert list(profiler.profile(lambda: None)) == ["total"]


def test_buffers_are_zero_and_apart_and_outlive_the_back_end():
    backend = cpu_backend()
    buffers = [
        backend.zeros((size,), torch.int8) for size in (0, 5, 300_001, 300_001, 9 << 20, *[7 << 20] * 6)
    ]
    for index, buffer in enumerate(buffers):
        assert not buffer.count_nonzero()
        buffer.fill_(index)
    backend.close()
    assert all((buffer == index).all() for index, buffer in enumerate(buffers))
    with pytest.raises(MemoryError):
        backend.zeros((1 << 60,), torch.int8)
