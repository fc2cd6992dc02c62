"""What the results belong to: the machine, the libraries' versions and the fast paths that are in use."""

import platform
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from importlib.metadata import distributions

import torch

from ssd_runtime.hardware.host import probe_cpu
from ssd_tune.selftest.result import Part, StageResult, pass_or_fail
from ssd_tune.selftest.scope import Scope


def parts(scope: Scope) -> list[Part]:
    return [partial(_machine, scope), _versions, partial(_fast_paths, scope)]


def _machine(scope: Scope) -> Iterator[StageResult]:
    cpu = probe_cpu()
    yield StageResult("host", "info", f"{cpu.name}, {len(cpu.cores)} cores, {platform.platform()}")
    if scope.on_gpu:
        gpu = torch.cuda.get_device_properties(scope.device)
        detail = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        yield StageResult(scope.device, "info", f"{detail}; {torch.cuda.device_count()} visible")


def _versions() -> Iterator[StageResult]:
    found = {"Python": platform.python_version(), "torch": torch.__version__, "CUDA": torch.version.cuda}
    for name in ("triton", "transformers"):
        found[name] = next((each.version for each in distributions(name=name)), None)
    yield StageResult(
        "versions", "info", ", ".join(f"{name} {each or 'none'}" for name, each in found.items())
    )


def _fast_paths(scope: Scope) -> Iterator[StageResult]:
    offered: tuple[str, ...] = ()
    with closing(scope.open()) as backend:
        in_use = backend.fast_paths
    if scope.on_gpu:
        from ssd_kernels.triton.fast_paths import offered_paths

        major, minor = torch.cuda.get_device_capability(scope.device)
        offered = offered_paths(10 * major + minor)
    detail = f"{', '.join(in_use) or 'none'} in use, of {', '.join(offered) or 'none'} offered here"
    yield pass_or_fail(f"the {scope.numerics.backend} back end's fast paths", in_use == offered, detail)
