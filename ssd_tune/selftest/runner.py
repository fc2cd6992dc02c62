"""Runs each stage in a process of its own, so that a device fault or a hang costs that stage alone."""

import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from subprocess import PIPE, Popen, TimeoutExpired

from ssd_runtime.validation import check_choice
from ssd_runtime.workers.child import kill_child, start_child
from ssd_runtime.workers.process import kill_with_descendants
from ssd_tune.selftest.result import SelftestResult, last_lines
from ssd_tune.selftest.stages import STAGES, TIMED_STAGES

TIME_LIMIT = 460.0
_STAGE_LIMIT = 240.0
_POLL_SECONDS = 0.2


def run_selftest(
    device: str = "cuda:0",
    *,
    stages: Sequence[str] = (),
    on_result: Callable[[SelftestResult], None] = lambda _: None,
    time_limit: float = TIME_LIMIT,
) -> list[SelftestResult]:
    """Runs `stages`, by default all. A missing device raises InputError; a failed check never raises."""
    from ssd_tune.selftest.scope import scope_for  # imports torch

    for stage in stages:
        check_choice("stages", stage, STAGES)
    scope = scope_for(device)
    scope.require_device()
    deadline, results, stopped = time.monotonic() + time_limit, [], threading.Event()

    def run(stage: str) -> list[SelftestResult]:
        return _run_stage(stage, scope.device, min(_STAGE_LIMIT, deadline - time.monotonic()), stopped)

    # Most of an untimed stage is compiling, so those run side by side. A timed stage has the device alone.
    chosen = [stage for stage in STAGES if stage in stages or not stages]
    untimed = [stage for stage in chosen if stage not in TIMED_STAGES]
    for group in (untimed, *([stage] for stage in chosen if stage in TIMED_STAGES)):
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            try:
                for found in pool.map(run, group):
                    results += found
                    for result in found:
                        on_result(result)
            except BaseException:
                stopped.set()
                raise
    return results


def _run_stage(stage: str, device: str, seconds: float, stopped: threading.Event) -> list[SelftestResult]:
    start, failure = time.monotonic(), None
    with start_child("ssd_tune.selftest.worker", stage, device, stdout=PIPE, stderr=PIPE) as process:
        try:
            output, errors = _communicate(process, start + seconds, stopped)
            if process.returncode:
                failure = f"its process ended with status {process.returncode}:\n{last_lines(errors)}"
        except TimeoutExpired as expired:
            output, remedy = expired.stdout or b"", f"Compiled kernels are kept: try stages={stage} alone."
            failure = f"out of time after {max(seconds, 0):.0f} s. {remedy}"
            with suppress(ModuleNotFoundError):  # without psutil, no stage starts a search
                kill_with_descendants(process.pid)
            kill_child(process)
    results = [SelftestResult(stage, *json.loads(line)) for line in output.split(b"\n")[:-1]]
    if failure:
        results.append(SelftestResult(stage, "runs to its end", "fail", failure, time.monotonic() - start))
    return results


def _communicate(process: Popen[bytes], deadline: float, stopped: threading.Event) -> tuple[bytes, bytes]:
    """Returns the process's stdout and stderr. Raises TimeoutExpired at the deadline, or once stopped."""
    while True:
        try:
            return process.communicate(timeout=_POLL_SECONDS)
        except TimeoutExpired:
            if stopped.is_set() or time.monotonic() > deadline:
                raise
