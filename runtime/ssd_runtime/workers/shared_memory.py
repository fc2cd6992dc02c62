"""A matrix in memory that a worker and its parent share, pinned where a GPU copies to or from it."""

import ctypes
import logging
import mmap
import os
import tempfile
from functools import cache

import torch
from torch import Tensor

log = logging.getLogger(__name__)
_PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE: pinned for every device


def anonymous_file() -> int:
    """Returns the descriptor of an empty file with no name. It is freed when its last holder ends."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("ssd-tune")  # /dev/shm's limit, 64 MB in a container, does not apply
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class SharedMatrix:
    """One process's float32 view of a file that both hold. The processes take turns by their messages.

    With `pin`, call it only from a thread that has claimed its GPU, and while no copy is under way.
    """

    def __init__(self, descriptor: int, pin: bool) -> None:
        self.descriptor, self._pin, self._is_pinned = descriptor, pin, False
        self.values = torch.empty(0, 0, device="cpu")

    def resize(self, rows: int, columns: int) -> None:
        """Maps the file in this shape. The file only grows, so the other side's view stays valid."""
        if not rows or self.values.shape == (rows, columns):
            return
        self._unmap()
        size = 4 * rows * columns
        if os.fstat(self.descriptor).st_size < size:
            os.ftruncate(self.descriptor, size)
        memory = mmap.mmap(self.descriptor, size)  # it stays mapped for as long as any view of it lives
        self.values = torch.frombuffer(memory, dtype=torch.float32).view(rows, columns)
        self._is_pinned = self._pin and _register(self.values)

    def close(self) -> None:
        self._unmap()
        os.close(self.descriptor)

    def _unmap(self) -> None:
        if self._is_pinned:  # or a later mapping at this address would be taken for these pages
            _driver().cuMemHostUnregister(ctypes.c_void_p(self.values.data_ptr()))
        self.values, self._is_pinned = torch.empty(0, 0, device="cpu"), False


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _register(memory: Tensor) -> bool:
    """Pins the memory, and tells whether that worked.

    This is cudaHostRegister's form in the driver, which only returns its error. The runtime's would also
    keep it, and torch would raise it at the next kernel.
    """
    address, size = ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(memory.nbytes)
    try:
        status = _driver().cuMemHostRegister_v2(address, size, ctypes.c_uint(_PORTABLE))
        failure = f"CUDA error {status}" if status else None
    except OSError as error:
        failure = str(error)
    if failure:
        log.warning("Shared memory could not be pinned (%s), so copies to the GPU are slower.", failure)
    return not failure
