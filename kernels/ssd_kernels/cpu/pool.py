"""The thread pool of c/pool.c, and the recorded lists of calls that it replays."""

import ctypes
import os
import weakref
from array import array
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from typing import NamedTuple

from ssd_kernels.errors import StructMismatch


def struct_size(library: ctypes.CDLL, name: str) -> int:
    return c_int64.in_dll(library, f"{name}_size").value


def check_struct_size(name: str, in_python: int, in_c: int) -> None:
    if in_python != in_c:
        raise StructMismatch(
            f"Python writes {in_python} bytes for the struct of `{name}`, and the C kernels read {in_c}. "
            "Give both sides the same fields, in ssd_kernels/cpu and ssd_kernels/cpu/c."
        )


class Op(NamedTuple):
    name: str
    address: int
    struct_size: int

    @classmethod
    def find(cls, library: ctypes.CDLL, name: str) -> "Op":
        return cls(name, ctypes.cast(library[name], c_void_p).value or 0, struct_size(library, name))


class Program:
    """Calls in the form that `pool_replay` reads, and the operands that their addresses point into."""

    def __init__(self) -> None:
        self.words = array("q")
        self.names: list[str] = []
        self._operands: list[object] = []

    def add(self, op: Op, operands: object, arguments: Sequence[int]) -> None:
        check_struct_size(op.name, len(arguments) * self.words.itemsize, op.struct_size)
        self.words.fromlist([op.address, len(arguments), *arguments])
        self.names.append(op.name)
        self._operands.append(operands)


class Pool:
    def __init__(self, library: ctypes.CDLL, cores: Sequence[int], pin: bool) -> None:
        library.pool_open.restype = c_void_p
        library.pool_replay.argtypes = (c_void_p, c_void_p, c_int64, c_void_p)
        self._library = library
        self.threads = max(1, len(cores))
        self._cores = list(cores) if pin and cores else [-1] * self.threads  # -1 leaves a thread unpinned
        core_array = (c_int64 * self.threads)(*self._cores)
        self._handle = c_void_p(library.pool_open(core_array, c_int64(self.threads)))
        if not self._handle:
            raise MemoryError("could not allocate a thread pool")
        self._owner = os.getpid()
        # At exit another thread may still be replaying.
        weakref.finalize(self, _free, library, self._handle, self._owner).atexit = False

    def pin_caller(self) -> None:
        self._library.pool_pin_caller(c_int64(self._cores[0]))

    def replay(self, program: Program, seconds: ctypes.Array[ctypes.c_double] | None = None) -> None:
        """Runs the calls without the GIL, each timed into `seconds` if given. Calling threads take turns."""
        address, calls = program.words.buffer_info()[0], len(program.names)
        if self._library.pool_replay(self._handle, address, calls, seconds):
            raise MemoryError("could not allocate a workspace for the cpu kernels")

    def stop(self) -> None:
        if os.getpid() == self._owner:
            self._library.pool_stop(self._handle)


def _free(library: ctypes.CDLL, handle: c_void_p, owner: int) -> None:
    if os.getpid() == owner:  # a forked child has none of the threads to wait for
        library.pool_free(handle)
