"""Prints whether a trial worker finds each `CompileJob` in Triton's cache, for its check and its launch."""

import json
import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from pydantic import TypeAdapter
from triton.backends.compiler import GPUTarget

from ssd_kernels.profiling import open_bench
from ssd_kernels.triton.backend import TritonBackend
from ssd_kernels.triton.fast_paths import assembler_for
from ssd_kernels.triton.launcher import DryLauncher
from ssd_tune.tiles.compile_pool import CompileJob


def launch(backend, job):
    """Takes the bench's launches through Triton's own launch code, as far as the compiled binary."""
    target = GPUTarget("cuda", job.architecture, 32)
    triton.runtime.jit.driver = SimpleNamespace(
        active=SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    call = open_bench(backend, job.shape, cold_bytes=1, context=512)._call(job.rows)
    for work in backend.launcher.record(partial(call.run, 0, dict(job.tile))):
        with assembler_for(work.arguments):
            work.kernel.run(grid=work.grid, warmup=True, **work.arguments)


def hits_of(job):
    launcher = DryLauncher(job.architecture, job.fast_paths)
    launcher.device = torch.device("cpu")  # for tensors with real addresses
    backend, hits = TritonBackend(job.numerics, launcher), {"check": [], "launch": []}
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits["check"].append(cache_hit)
    backend.tile_problem(job.shape, job.rows, dict(job.tile))
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits["launch"].append(cache_hit)
    launch(backend, job)
    return hits


if __name__ == "__main__":
    jobs = TypeAdapter(list[CompileJob]).validate_json(sys.argv[1])
    print(json.dumps(list(map(hits_of, jobs))))
