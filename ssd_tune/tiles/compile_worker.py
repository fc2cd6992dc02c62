"""One process of a `CompilePool`. It compiles for an architecture, and opens no GPU."""

import heapq

from pydantic import TypeAdapter

from ssd_kernels.triton.backend import TritonBackend
from ssd_kernels.triton.launcher import DryLauncher
from ssd_runtime.workers.link import Link
from ssd_runtime.workers.process import worker_main
from ssd_tune.tiles.compile_pool import CompileJob

_BATCH = TypeAdapter(list[tuple[int, int, CompileJob]])  # each job after its priority and its number


def serve(link: Link) -> None:
    queue: list[tuple[int, int, CompileJob]] = []
    while True:
        while not queue or link.readable():
            queue += _BATCH.validate_json(link.receive().parts[0])
            heapq.heapify(queue)
        _, number, job = heapq.heappop(queue)
        link.send_json(0, [number, _problem(job)])


def _problem(job: CompileJob) -> str | None:
    backend = TritonBackend(job.numerics, DryLauncher(job.architecture, job.fast_paths))
    try:
        return backend.tile_problem(job.shape, job.rows, dict(job.tile))
    except Exception as error:  # the compiler's passes and its assembler share no type of error
        return f"it does not compile ({type(error).__name__})"


if __name__ == "__main__":
    worker_main(serve)
