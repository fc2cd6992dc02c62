"""One end of the links being timed. It uses the engine's own collectives: NCCL on GPUs, gloo otherwise."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ssd_runtime.errors import EngineError
from ssd_runtime.ranks.collectives import Collectives
from ssd_runtime.ranks.local import open_file_store
from ssd_runtime.ranks.protocol import LOOPBACK
from ssd_runtime.spec import Options
from ssd_runtime.workers.link import Link
from ssd_runtime.workers.messages import from_json
from ssd_runtime.workers.process import worker_main
from ssd_tune.bringup.measure.protocol import ACKNOWLEDGE, FIGURES, LinkJob

if TYPE_CHECKING:
    from ssd_kernels.triton.launcher import Launcher

SMALL, VERIFY = 16, 8 * 8192
"""Floats in a small message, and in the sums of eight rows of a 70B model."""
LARGE = {"cuda": 2**24, "cpu": 2**20}
_BATCHES = 5
_CAPTURED_CALLS = 100


def serve(link: Link) -> None:
    torch.set_num_threads(1)
    while True:
        message = link.receive()
        if message.kind == ACKNOWLEDGE:
            link.send(ACKNOWLEDGE)
            continue
        job = from_json(LinkJob, message.json())
        try:
            figures = _time_group(job) if job.size > 1 else _time_host_copies(job)
        except (RuntimeError, AssertionError) as error:  # torch raises both
            raise EngineError(str(error)) from error
        link.send_json(FIGURES, figures)


def _time_group(job: LinkJob) -> dict[str, float]:
    device = _claim(job.device)
    launcher = _graph_launcher(device)
    options = Options(rank_timeout=job.timeout, load_timeout=job.timeout)
    group = Collectives(open_file_store(job.store), job.rank, job.size, device, LOOPBACK, options)

    def agree(seconds: float) -> float:
        total = torch.tensor([seconds], device=device)
        group.all_reduce(total)
        return float(total) / job.size

    def step_seconds(call: Callable[[], None], result: Tensor) -> float:
        """Times a collective as a step runs it: on a GPU in a graph, which saves the cost of each call."""
        count = _CAPTURED_CALLS if launcher else 1
        if launcher:
            call = launcher.capture(partial(_submit, launcher, call, count))
        result.zero_()  # capturing ran it once, and what is checked must come from the replays
        return _seconds(call, device, job.timing, agree) / count

    def gather_seconds(count: int, in_step: bool) -> float:
        parts = torch.zeros(job.size, count, device=device)
        gather = partial(group.all_gather, parts, _pattern(count, device) + job.rank)
        seconds = step_seconds(gather, parts) if in_step else _seconds(gather, device, job.timing, agree)
        _expect(parts, _pattern(count, device) + torch.arange(job.size, device=device)[:, None])
        return seconds

    large, summed = LARGE[device.type], _pattern(VERIFY, device)
    group.all_reduce(summed)
    _expect(summed, _pattern(VERIFY, device) * job.size)
    figures = {
        "latency": gather_seconds(SMALL, in_step=True),
        "bandwidth": 4 * large * (job.size - 1) / gather_seconds(large, in_step=False),
        "all_reduce": step_seconds(partial(group.all_reduce, summed), summed),
    }
    if launcher:
        launcher.close()  # first, since NCCL waits for the graphs that hold its collectives
    group.close()
    return figures


def _graph_launcher(device: torch.device) -> "Launcher | None":
    if device.type != "cuda":
        return None
    from ssd_kernels.triton.cuda import CudaLauncher  # only a GPU needs Triton

    return CudaLauncher(device)


def _submit(launcher: "Launcher", call: Callable[[], None], count: int) -> None:
    for _ in range(count):
        launcher.submit(call)


def _time_host_copies(job: LinkJob) -> dict[str, float]:
    device = _claim(job.device)

    def copy_seconds(count: int) -> float:
        source = torch.empty(count, pin_memory=device.type == "cuda").copy_(_pattern(count, device))
        copy = torch.zeros(count, device=device)
        seconds = _seconds(partial(copy.copy_, source), device, job.timing, lambda seconds: seconds)
        _expect(copy, _pattern(count, device))
        return seconds

    large = LARGE[device.type]
    return {"latency": copy_seconds(SMALL), "bandwidth": 4 * large / copy_seconds(large)}


def _claim(name: str) -> torch.device:
    device = torch.device(name)
    torch.get_device_module(device).set_device(device)
    return device


def _pattern(count: int, device: torch.device) -> Tensor:
    """Returns small whole numbers to send, so that their sums are exact in any order."""
    return (torch.arange(count, device=device) % 8191).float()


def _expect(found: Tensor, expected: Tensor) -> None:
    if not torch.equal(found, expected):
        raise EngineError("The data that arrived is not the data that was sent.")


def _seconds(
    call: Callable[[], object], device: torch.device, timing: float, agree: Callable[[float], float]
) -> float:
    """Returns the median time of a call. Ranks must make as many calls, so they `agree` on an estimate."""

    def batch(count: int) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / count

    batch(1)
    count = max(1, round(timing / _BATCHES / agree(batch(3))))
    return statistics.median(batch(count) for _ in range(_BATCHES))


if __name__ == "__main__":
    worker_main(serve)
