"""Allocates zeros on huge pages, which avoid TLB misses, or on small ones, which commit less memory."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
_REGION_BYTES = 32 << 20
_ALIGNMENT = 128


class HugePages:
    """Allocates tensors from shared regions, as a small model's matrices are each less than a huge page.

    A page is committed when it is first touched, and a region is returned with its last tensor.
    """

    def __init__(self) -> None:
        self._region: mmap.mmap | None = None
        self._used = 0

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        size = math.ceil(count * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
        if size >= _REGION_BYTES // 4:
            region, offset = _map_region(size)
        else:
            if self._region is None or self._used + size > len(self._region):
                self._region, self._used = _map_region(_REGION_BYTES)
            region, offset = self._region, self._used
            self._used += size
        return torch.frombuffer(region, dtype=dtype, count=count, offset=offset).view(tuple(shape))

    def release(self) -> None:
        self._region = None


def small_page_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    region = _map(math.prod(shape) * dtype.itemsize, "MADV_NOHUGEPAGE")
    return torch.frombuffer(region, dtype=dtype).view(tuple(shape))


def _map_region(size: int) -> tuple[mmap.mmap, int]:
    """Maps memory, and returns the mapping and the offset of its first whole huge page."""
    region = _map(size + HUGE_PAGE, "MADV_HUGEPAGE")
    return region, -ctypes.addressof(ctypes.c_char.from_buffer(region)) % HUGE_PAGE


def _map(size: int, advice: str) -> mmap.mmap:
    try:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"could not allocate {size / 2**20:.0f} MiB: {error}") from error
    with suppress(AttributeError, OSError):  # not every system has huge pages
        region.madvise(getattr(mmap, advice))
    return region
