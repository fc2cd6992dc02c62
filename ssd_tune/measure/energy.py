"""Energy that an engine's GPUs have used."""

from ssd_runtime.placement import Binding


def read_joules(binding: Binding) -> float | None:
    return None
