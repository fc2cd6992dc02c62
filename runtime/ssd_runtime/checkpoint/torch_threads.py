"""Keeps torch on the loading thread, while the cpu back end's own threads round and pack.

Torch's threads wait for each other after every small op. That takes milliseconds on a busy machine, or on
the one core that they inherit from a pinned thread, and a model with experts has many thousands of such ops.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ssd_kernels.backend import Backend


@contextmanager
def serial_torch(backend: Backend) -> Iterator[None]:
    if backend.numerics.backend != "cpu" or not torch.backends.openmp.is_available():
        yield
        return
    # OpenMP's count is this thread's alone. torch.set_num_threads would also change it for later threads.
    before, set_threads = torch.get_num_threads(), ctypes.CDLL(torch._C.__file__).omp_set_num_threads
    set_threads(1)
    try:
        yield
    finally:
        set_threads(before)
