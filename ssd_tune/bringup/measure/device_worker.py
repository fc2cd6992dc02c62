"""The process that measures one device. The same code runs on a GPU and on a set of cores."""

import statistics
import time

import torch

from ssd_kernels.backend import Backend
from ssd_kernels.profiling import check_ops, multiply_rate, open_bench, read_bandwidth
from ssd_kernels.profiling.timing import uncached_bytes
from ssd_kernels.registry import open_backend
from ssd_kernels.system import is_full_disk
from ssd_kernels.tiles import LinearShape
from ssd_runtime.errors import EngineError
from ssd_runtime.hardware.defaults import default_numerics
from ssd_runtime.workers.link import Link
from ssd_runtime.workers.messages import from_json
from ssd_runtime.workers.process import worker_main
from ssd_tune.bringup.facts import CorrectnessResult
from ssd_tune.bringup.measure.protocol import DONE, FIGURES, LOAD_OFF, LOAD_ON, STAGE, DeviceJob

LAYER = LinearShape(4096, 8192, "bf16")
ROWS = (1, 2, 4, 6, 8, 12, 16, 32, 64, 128, 256)
_HIGHEST_COST = 4.0
"""Once a pass costs this many times a pass over one row, more rows show nothing new."""


def serve(link: Link) -> None:
    job = from_json(DeviceJob, link.receive().json())
    try:
        _measure(link, job)
    except Exception as error:  # a faulty device may raise anything, and that is the finding
        if is_full_disk(error):
            raise
        raise EngineError(f"{type(error).__name__}: {error}") from error
    link.send(DONE)


def _measure(link: Link, job: DeviceJob) -> None:
    def report(**figures: object) -> None:
        link.send_json(FIGURES, figures)

    device = job.device
    link.send_json(STAGE, "opening the device")
    numerics = default_numerics(device.name, "bf16")
    backend = open_backend(numerics, device.name, cores=device.cores, pin=device.pin)
    backend.claim_thread()
    cold_bytes = min(uncached_bytes(backend), job.most_bytes // 2)

    link.send_json(STAGE, "reading memory")
    report(bandwidth=read_bandwidth(backend, job.timing, 2 * cold_bytes))

    link.send_json(STAGE, "multiplying matrices")
    multiply_rate(backend, seconds=0)  # the load proper starts with everything loaded and the clocks up
    link.send(LOAD_ON)
    flops = multiply_rate(backend, seconds=job.load)
    link.send(LOAD_OFF)
    report(flops=flops)

    if job.check_kernels:
        link.send_json(STAGE, "checking the kernels")
        kernels = []
        for check in check_ops(backend, list(dict.fromkeys(("bf16", "int8", *job.formats)))):
            detail = f"error {check.error:.1e}, tolerance {check.tolerance:.0e}"
            kernels.append(CorrectnessResult(check.name, check.ok, detail))
        report(kernels=kernels)

    link.send_json(STAGE, "timing a layer")
    report(row_seconds=_row_seconds(backend, cold_bytes, job.timing))
    backend.close()

    if job.selftest:
        from ssd_tune.selftest import run_selftest

        link.send_json(STAGE, "running the self-test")
        torch.cuda.empty_cache()  # it runs in processes of its own
        results = run_selftest(device.name, on_result=lambda _: report())  # resets the timeout
        graded = [each for each in results if each.status in ("pass", "fail")]
        parts = [CorrectnessResult(f"{each.stage}: {each.name}", each.passed, each.detail) for each in graded]
        report(selftest=parts)


def _row_seconds(backend: Backend, cold_bytes: int, seconds: float) -> dict[int, float]:
    """Returns one layer's time at each row count. The counts alternate, so that drift affects all alike."""
    bench = open_bench(backend, LAYER, cold_bytes=cold_bytes)
    timers, estimates = {}, {}
    for rows in ROWS:
        timers[rows] = bench.timer(rows)
        estimates[rows] = min(timers[rows]() for _ in range(2))
        if rows >= 16 and estimates[rows] > _HIGHEST_COST * estimates[1]:
            break
    rounds: list[dict[int, float]] = []
    deadline = time.perf_counter() + 2 * seconds
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append({rows: timer() for rows, timer in timers.items()})
    return {rows: statistics.median(each[rows] for each in rounds) for rows in timers}


if __name__ == "__main__":
    worker_main(serve)
