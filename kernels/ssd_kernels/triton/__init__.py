"""The GPU back end: Triton kernels, replayed as CUDA graphs. On the CPU it runs in Triton's interpreter."""

import torch

from ssd_kernels.backend import Backend
from ssd_kernels.errors import BackendUnavailable
from ssd_kernels.numerics import Numerics


def create(numerics: Numerics, device: str, *, fast_paths: bool = True, **_: object) -> Backend:
    try:
        import triton  # noqa: F401
    except ImportError as error:
        raise BackendUnavailable(
            f"The triton back end needs Triton, which cannot be imported ({error}). "
            "Run `pip install 'triton>=3.6'` (Linux only), or use the cpu back end."
        ) from error
    from ssd_kernels.triton.backend import TritonBackend
    from ssd_kernels.triton.cuda import open_launcher
    from ssd_kernels.triton.launcher import InterpreterLauncher

    where = torch.device(device)
    launcher = InterpreterLauncher() if where.type == "cpu" else open_launcher(where, fast_paths)
    return TritonBackend(numerics, launcher)
