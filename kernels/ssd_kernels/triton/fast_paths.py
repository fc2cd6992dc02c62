"""The ways to build and launch kernels that only a GPU can prove, and which GPUs are offered each."""

import ctypes
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from triton import knobs
from triton.backends.nvidia import compiler

NEWER_ASSEMBLER = "newer_assembler"
"""The CUDA 13 ptxas that Triton ships for Blackwell. Its default, 12.8, has miscompiled Hopper kernels."""
DEPENDENT_LAUNCH = "dependent_launch"
"""Programmatic dependent launch: a kernel starts while the one before it ends."""

_NEWER_PTX = 90  # only CUDA 13 assembles it, and Triton keys its caches by it
_wants_newer = ContextVar("wants_newer", default=False)
_usual_assembler = compiler.get_ptxas


def offered_paths(architecture: int) -> tuple[str, ...]:
    """Returns the fast paths to try on a GPU of this compute capability, under this machine's driver."""
    newer = architecture == 90 and has_newer_assembler() and _driver_version() >= 13000
    chosen = newer and "TRITON_PTXAS_PATH" not in os.environ
    return (NEWER_ASSEMBLER,) * chosen + (DEPENDENT_LAUNCH,) * (architecture >= 90)


def has_newer_assembler() -> bool:
    try:
        return int(knobs.nvidia.ptxas_blackwell.version.partition(".")[0]) >= 13
    except RuntimeError:  # some distributions' builds of Triton leave it out
        return False


def launch_options(paths: Sequence[str]) -> dict[str, Any]:
    dependent = DEPENDENT_LAUNCH in paths
    options: dict[str, Any] = {"PDL": dependent, "launch_pdl": dependent}
    return options | {"ptx_version": _NEWER_PTX} if NEWER_ASSEMBLER in paths else options


@contextmanager
def assembler_for(options: Mapping[str, Any]) -> Iterator[None]:
    """Gives this thread the assembler that a launch asks for.

    Triton's own setting holds for the whole process and its children, so it would reach the caller's kernels.
    """
    newer = options.get("ptx_version") == _NEWER_PTX
    if newer:
        compiler.get_ptxas_version(90)  # remembered for every later cache key, so it must be the usual one's
        compiler.get_ptxas = _assembler
    token = _wants_newer.set(newer)
    try:
        yield
    finally:
        _wants_newer.reset(token)


def _assembler(architecture: int) -> Any:
    return knobs.nvidia.ptxas_blackwell if _wants_newer.get() else _usual_assembler(architecture)


def _driver_version() -> int:
    """Returns the newest CUDA that the driver runs, such as 13000, or 0 without one. It opens no GPU."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value
