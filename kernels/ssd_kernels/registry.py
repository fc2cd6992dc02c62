"""Opens a back end by name, importing it only then."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from ssd_kernels.numerics import Numerics

if TYPE_CHECKING:
    from ssd_kernels.backend import Backend

BACKENDS = {"reference": "ssd_kernels.reference", "cpu": "ssd_kernels.cpu", "triton": "ssd_kernels.triton"}


def open_backend(
    numerics: Numerics,
    device: str = "cpu",
    *,
    cores: Sequence[int] = (0,),
    pin: bool = False,
    cache_dir: Path | None = None,
    fast_paths: bool = True,
) -> "Backend":
    """Opens the back end that `numerics` names on a torch device. Raises BackendUnavailable.

    A CPU back end runs one thread per entry of `cores`, held there if `pin`. Without `fast_paths`, a GPU
    takes the plain paths.
    """
    module = import_module(BACKENDS[numerics.backend])
    backend: Backend = module.create(
        numerics, device, cores=cores, pin=pin, cache_dir=cache_dir, fast_paths=fast_paths
    )
    return backend
