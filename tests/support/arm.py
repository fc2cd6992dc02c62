"""The cpu back end with its C kernels cross-compiled for Arm, and run by qemu in another process."""

import mmap
import subprocess
from array import array
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from unittest.mock import patch

import torch

from ssd_kernels.cpu import CpuBackend
from ssd_kernels.cpu.builds import core_build, linear_build
from ssd_kernels.cpu.compiler import compile_library, load_library
from ssd_kernels.cpu.library_cache import short_digest
from ssd_kernels.processor import sets_with

ARM_SETS = sets_with(["asimd", "asimddp"])
_MEMORY_BYTES = 64 << 20
_PAGE = 4096


@dataclass(frozen=True)
class Toolchain:
    compiler: str
    qemu: str
    folder: Path

    def library(self, build):
        path = self.folder / f"{short_digest(repr(build).encode())}.so"
        if not path.exists():
            compile_library([[self.compiler]], *build, path)
        return path

    def runner(self):
        path = self.folder / "runner"
        if not path.exists():
            subprocess.run([self.compiler, Path(__file__).with_name("arm_runner.c"), "-o", path], check=True)
        return path


class Address(int):
    """A tensor's address that remembers its storage, so that a call's operands can be copied."""


def _address_of(tensor):
    address = Address(torch._C.TensorBase.data_ptr(tensor))
    address.storage = tensor.untyped_storage()
    return address


class ArmBackend(CpuBackend):
    """Copies each call's operands to the emulated process and back. It cannot capture a step."""

    def __init__(self, numerics, instructions, toolchain, process, memory):
        host_library = load_library(*core_build(ARM_SETS["portable"]), None)
        super().__init__(numerics, instructions, host_library, (0,), False, None)
        self._toolchain, self._process = toolchain, process
        self._shared = torch.frombuffer(memory, dtype=torch.uint8)
        self._base = int(process.stdout.readline())

    def _op(self, name):
        return name, core_build(self.instructions)

    def _linear_op(self, name, format):
        return name, linear_build(self.instructions, format, self.numerics.activations)

    def _call_now(self, op, *arguments):
        storages = {each.storage.data_ptr(): each.storage for each in arguments if isinstance(each, Address)}
        copies, shifts, used = [], {}, _PAGE
        for start, storage in storages.items():
            own = torch.empty(0, dtype=torch.uint8).set_(storage)
            copies.append((own, self._shared[used : used + len(own)].copy_(own)))
            shifts[start] = self._base + used - start
            used += (len(own) // _PAGE + 1) * _PAGE
        moved = [
            each + shifts[each.storage.data_ptr()] if isinstance(each, Address) else each
            for each in arguments
        ]
        call = torch.frombuffer(array("q", [0, len(moved), *moved]), dtype=torch.uint8)
        self._shared[: len(call)] = call
        name, build = op
        print(name, self._toolchain.library(build), file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "0\n", f"{name} failed under qemu"
        for own, copy in copies:
            own.copy_(copy)


@contextmanager
def arm_backend(toolchain, name, numerics, threads=3):
    """Opens the back end on an emulated processor that has the set's features and few others."""
    instructions = ARM_SETS[name]
    processor = "neoverse-n1" if "asimddp" in instructions.features else "cortex-a72"
    emulator = [toolchain.qemu, "-cpu", processor, "-L", "/usr/aarch64-linux-gnu"]
    core = toolchain.library(core_build(instructions))
    with NamedTemporaryFile(dir=toolchain.folder) as file:
        file.truncate(_MEMORY_BYTES)
        command = [*emulator, toolchain.runner(), file.name, core, str(threads)]
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process,
            patch.object(torch.Tensor, "data_ptr", _address_of),
        ):
            yield ArmBackend(numerics, instructions, toolchain, process, mmap.mmap(file.fileno(), 0))
