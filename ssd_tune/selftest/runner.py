"""Runs each stage in a process of its own, so that a device fault or a hang costs that stage alone."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from ssd_runtime.errors import InputError
from ssd_runtime.validation import check_choice
from ssd_tune.selftest.result import SelftestResult
from ssd_tune.selftest.stages import STAGES, TIMED_STAGES

if TYPE_CHECKING:
    from ssd_tune.selftest.scope import Scope

TIME_LIMIT = 460.0
_STAGE_LIMIT = 240.0


def run_selftest(
    device: str = "cuda:0",
    *,
    stages: Sequence[str] = (),
    on_result: Callable[[SelftestResult], None] = lambda _: None,
    time_limit: float = TIME_LIMIT,
) -> list[SelftestResult]:
    """No `stages` means all. A missing device raises InputError; a failed check never raises."""
    from ssd_tune.selftest.scope import scope_for  # imports torch

    for stage in stages:
        check_choice("stages", stage, STAGES)
    scope = scope_for(device)
    _require_device(scope)
    deadline, results = time.monotonic() + time_limit, []

    def run(stage: str) -> list[SelftestResult]:
        return _run_stage(stage, scope.device, min(_STAGE_LIMIT, deadline - time.monotonic()))

    # Most of an untimed stage is compiling, so those run side by side. A timed stage has the device alone.
    chosen = [stage for stage in STAGES if stage in stages or not stages]
    untimed = [stage for stage in chosen if stage not in TIMED_STAGES]
    for wave in (untimed, *([stage] for stage in chosen if stage in TIMED_STAGES)):
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            for found in pool.map(run, wave):
                results += found
                for result in found:
                    on_result(result)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return results


def _require_device(scope: "Scope") -> None:
    import torch

    count = torch.cuda.device_count() if scope.on_gpu else 0
    if scope.on_gpu and torch.device(scope.device).index >= count:
        raise InputError(
            f"There is no {scope.device}: torch {torch.__version__} sees {count} CUDA devices. Check the "
            "driver, CUDA_VISIBLE_DEVICES and that torch is a CUDA build. device=cpu tests the cpu back end.",
            "device",
        )


def _run_stage(stage: str, device: str, seconds: float) -> list[SelftestResult]:
    command = [sys.executable, "-P", "-m", "ssd_tune.selftest.worker", stage, device]
    start, failure = time.monotonic(), None
    try:
        run = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=max(seconds, 0.01)
        )
        output = run.stdout
        if run.returncode:
            last_words = "\n".join(run.stderr.decode(errors="replace").strip().splitlines()[-12:])
            failure = f"its process ended with status {run.returncode}:\n{last_words}"
    except subprocess.TimeoutExpired as expired:
        output = expired.stdout or b""
        failure = (
            f"out of time after {max(seconds, 0):.0f} s. Compiled kernels are kept: try stages={stage} alone."
        )
    results = [SelftestResult(stage, *json.loads(line)) for line in output.split(b"\n")[:-1]]
    if failure:
        results.append(SelftestResult(stage, "runs to its end", "fail", failure, time.monotonic() - start))
    return results
