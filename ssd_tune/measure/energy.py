"""Energy that an engine's GPUs have used."""

from functools import cache

from ssd_runtime.hardware.machine import Gpu
from ssd_runtime.hardware.nvml import energy_joules
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.placement import Binding


def read_joules(binding: Binding) -> float | None:
    """Reads the GPUs' energy counter. Returns None where there is no GPU, or NVML does not tell."""
    gpus = _gpus(binding)
    return energy_joules(gpus) if gpus else None


@cache
def _gpus(binding: Binding) -> tuple[Gpu, ...]:
    names = {device.name for device in (*binding.ranks, binding.draft) if device} - {"cpu"}
    return tuple(gpu for gpu in probe_machine().gpus if gpu.device in names) if names else ()
