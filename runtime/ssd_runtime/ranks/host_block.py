"""A block of host memory that other processes can map, for ranks in Triton's interpreter."""

import mmap
import os
from pathlib import Path

import torch
from torch import Tensor

from ssd_runtime.workers.shared_memory import anonymous_file


class HostBlock:
    """A `Block` in a file with no name, which goes when its last process does. Linux only, as Triton is."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._mapped: list[Tensor] = []

    def allocate(self, nbytes: int) -> tuple[Tensor, str]:
        self._descriptor = anonymous_file()
        os.ftruncate(self._descriptor, nbytes)
        return _mapping(self._descriptor), f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def map(self, handle: str) -> int:
        with Path(handle).open("r+b") as file:
            self._mapped.append(_mapping(file.fileno()))
        return self._mapped[-1].data_ptr()

    def unmap(self) -> None:
        self._mapped.clear()

    def free(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None


def _mapping(descriptor: int) -> Tensor:
    """Maps a whole file for as long as the tensor lives."""
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
