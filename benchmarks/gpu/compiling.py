"""Compiles every launch of the presets and the self-test. Each must fit shared memory and not spill."""

import argparse
import multiprocessing
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import triton

from benchmarks.gpu.launches import Recording, record
from benchmarks.tables import print_table
from ssd_kernels.triton.fast_paths import (
    DEPENDENT_LAUNCH,
    NEWER_ASSEMBLER,
    has_newer_assembler,
    launch_options,
)
from ssd_kernels.triton.launcher import Launch
from ssd_kernels.triton.packing import thread_run
from ssd_kernels.triton.resources import Specialisation, specialise

TARGETS = {
    "sm_90+pdl+newer": (90, (NEWER_ASSEMBLER, DEPENDENT_LAUNCH)),
    "sm_90+pdl": (90, (DEPENDENT_LAUNCH,)),
    "sm_100+pdl": (100, (DEPENDENT_LAUNCH,)),
    "sm_89": (89, ()),
    "sm_80": (80, ()),
    "sm_90": (90, ()),
    "sm_90+newer": (90, (NEWER_ASSEMBLER,)),
    "sm_100": (100, ()),
}
"""Each architecture with each set of fast paths that can pass its checks there."""

_binaries: list[Specialisation] = []  # forked compilers inherit them


@dataclass(frozen=True)
class Outcome:
    seconds: float
    """Of the processor, the assembler's included. Nearly none if Triton's cache holds the binary."""
    problem: str | None
    compiles: bool = True


def run(arguments: argparse.Namespace) -> int:
    torch.set_num_threads(1)
    recordings = []
    for source in arguments.sources:
        recordings += map(_without_operands, record(source))
        print(f"Recorded {source}.", flush=True)
    failures = 0
    for name in arguments.targets:
        if NEWER_ASSEMBLER in TARGETS[name][1] and not has_newer_assembler():
            print(f"{name} is never used: Triton {triton.__version__} has no newer assembler.\n")
        else:
            failures += len(sweep(recordings, name, arguments.jobs))
    print(f"{failures} failures, with Triton {triton.__version__}.")
    return int(failures > 0)


def sweep(recordings: Sequence[Recording], target: str, jobs: int | None = None) -> list[str]:
    """Prints the counts for one target, and returns its failures. A tile that is only tried need not fit."""
    launches = {key: launch for each in recordings for key, launch in (each.launches | each.tried).items()}
    outcomes = dict(zip(launches, _compile_all(launches.values(), target, jobs), strict=True))
    required = {key for each in recordings for key in each.launches}
    failures = [
        f"{target}: {outcome.problem}, with {_constants(launches[key])}, in "
        + ", ".join(each.name for each in recordings if key in each.launches or key in each.tried)
        for key, outcome in outcomes.items()
        if outcome.problem and (key in required or not outcome.compiles)
    ]

    def row(name: str, keys: Mapping[Specialisation, Launch]) -> list[object]:
        unfit = sum(bool(outcomes[key].problem) for key in keys if key not in required)
        failed = sum(bool(outcomes[key].problem) for key in keys if key in required)
        return [name, len(keys), failed, unfit, round(sum(outcomes[key].seconds for key in keys))]

    rows = [row(each.name, each.launches | each.tried) for each in recordings]
    header = [target, "Binaries", "Failed", "Tried tiles that do not fit", "Seconds to compile"]
    print_table(header, [*rows, row("All, each once", launches)])
    for failure in failures:
        print("FAILED", failure, flush=True)
    return failures


def binary_for(launch: Launch, target: str) -> Specialisation:
    """Returns what a launch that was recorded for no particular GPU becomes on this target."""
    architecture, paths = TARGETS[target]
    layout = {"RUN": thread_run(architecture)} if launch.arguments.get("RUN") else {}
    arguments = {**launch.arguments, **launch_options(paths), **layout}
    return specialise(replace(launch, arguments=arguments), architecture)


def _compile_all(launches: Iterable[Launch], target: str, jobs: int | None) -> list[Outcome]:
    _binaries[:] = [binary_for(launch, target) for launch in launches]
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        return pool.map(_compile, range(len(_binaries)), chunksize=1)


def _compile(index: int) -> Outcome:
    start, binary = sum(os.times()[:4]), _binaries[index]
    try:
        problem, compiles = binary.compile().problem, True
    except Exception as error:  # the compiler's passes and its assembler share no type of error
        problem, compiles = f"{binary.key[0]} does not compile ({str(error).strip()[-300:]})", False
    return Outcome(sum(os.times()[:4]) - start, problem, compiles)


def _without_operands(recording: Recording) -> Recording:
    """Frees the host's tensors. A meta tensor at the same offset has the same type and alignment."""

    def blank(value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return value
        return torch.empty(16, dtype=value.dtype, device="meta")[value.data_ptr() % 16 // value.itemsize :]

    for launches in (recording.launches, recording.tried):
        for key, launch in launches.items():
            launches[key] = replace(
                launch, arguments={name: blank(each) for name, each in launch.arguments.items()}
            )
    return recording


def _constants(launch: Launch) -> str:
    given = launch.arguments
    words = [f"{name}={given[name]}" for name in given if name.isupper() or name.startswith("num_")]
    types = [
        f"{name}={given[name].dtype}" for name in ("weight", "scale", "zeros") if given.get(name) is not None
    ]
    inputs = [f"{given['inputs']} inputs"] if "inputs" in given else []
    return " ".join(word for word in (*inputs, *types, *words) if not word.startswith("PDL="))
