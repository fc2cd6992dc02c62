"""Runs each stage in a process of its own, so that a device fault or a hang costs that stage alone."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from subprocess import DEVNULL, PIPE

from ssd_runtime.validation import check_choice
from ssd_runtime.workers.process import kill_with_descendants
from ssd_tune.selftest.result import SelftestResult, last_lines
from ssd_tune.selftest.stages import STAGES, TIMED_STAGES

TIME_LIMIT = 460.0
_STAGE_LIMIT = 240.0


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
    deadline, results = time.monotonic() + time_limit, []

    def run(stage: str) -> list[SelftestResult]:
        return _run_stage(stage, scope.device, min(_STAGE_LIMIT, deadline - time.monotonic()))

    # Most of an untimed stage is compiling, so those run side by side. A timed stage has the device alone.
    chosen = [stage for stage in STAGES if stage in stages or not stages]
    untimed = [stage for stage in chosen if stage not in TIMED_STAGES]
    for group in (untimed, *([stage] for stage in chosen if stage in TIMED_STAGES)):
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            for found in pool.map(run, group):
                results += found
                for result in found:
                    on_result(result)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return results


def _run_stage(stage: str, device: str, seconds: float) -> list[SelftestResult]:
    command = [sys.executable, "-P", "-m", "ssd_tune.selftest.worker", stage, device]
    start, failure = time.monotonic(), None
    with subprocess.Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE) as process:
        try:
            output, errors = process.communicate(timeout=max(seconds, 0.01))
            if process.returncode:
                failure = f"its process ended with status {process.returncode}:\n{last_lines(errors)}"
        except subprocess.TimeoutExpired as expired:
            output, remedy = expired.stdout or b"", f"Compiled kernels are kept: try stages={stage} alone."
            failure = f"out of time after {max(seconds, 0):.0f} s. {remedy}"
            with suppress(ModuleNotFoundError):  # without psutil, no stage starts a search
                kill_with_descendants(process.pid)
            process.kill()
    results = [SelftestResult(stage, *json.loads(line)) for line in output.split(b"\n")[:-1]]
    if failure:
        results.append(SelftestResult(stage, "runs to its end", "fail", failure, time.monotonic() - start))
    return results
