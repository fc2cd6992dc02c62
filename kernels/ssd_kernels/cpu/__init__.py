"""Small C kernels, compiled on first use for this processor and replayed on a thread pool."""

from collections.abc import Sequence
from pathlib import Path

from ssd_kernels.cpu.instructions import supported_sets
from ssd_kernels.cpu.layers import CpuLayers
from ssd_kernels.cpu.sampling import CpuSampling
from ssd_kernels.errors import BackendUnavailable
from ssd_kernels.numerics import Numerics


class CpuBackend(CpuLayers, CpuSampling):
    """The C kernels on a thread pool, in which the calling thread does the first core's share."""


def create(
    numerics: Numerics,
    device: str = "cpu",
    *,
    cores: Sequence[int] = (0,),
    pin: bool = False,
    cache_dir: Path | None = None,
    instructions: str | None = None,
) -> CpuBackend:
    """Opens the back end. `instructions` names one of `supported_sets()`; the default is the fastest."""
    if device.partition(":")[0] != "cpu":
        raise BackendUnavailable(f"The cpu back end cannot run on {device}. Use the triton back end there.")
    sets = supported_sets()
    chosen = sets.get(instructions or next(iter(sets)))
    if chosen is None:
        raise BackendUnavailable(f"This processor does not run {instructions}. Use one of {', '.join(sets)}.")
    return CpuBackend(numerics, chosen, cores, pin, cache_dir)
