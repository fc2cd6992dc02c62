"""The placements worth trying on a machine, before memory is counted."""

from collections.abc import Iterator
from dataclasses import replace

from ssd_runtime.hardware.defaults import MOST_DRAFT_CORES, spare_cores, tensor_parallel_degrees
from ssd_runtime.hardware.machine import Machine
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.placement import Placement

_MANY_CORES = 8  # from here on, half the cores may already fill the memory bus


def candidates(
    target: ModelConfig, drafted: bool, machine: Machine, max_devices: int | None = None
) -> list[Placement]:
    """`max_devices` counts GPUs, or cores on a machine with none. AR and SD may use every device."""
    if machine.gpus:
        found = _on_gpus(target, machine, min(len(machine.gpus), max_devices or len(machine.gpus)))
    else:
        found = _on_cores(target, machine, min(machine.cpu.fast_cores, max_devices or machine.cpu.fast_cores))
    return list(dict.fromkeys(each for each in found if drafted or each.draft == "none"))


def _on_gpus(target: ModelConfig, machine: Machine, gpus: int) -> Iterator[Placement]:
    for ranks in tensor_parallel_degrees(target, machine):
        alone = Placement("gpu", ranks)
        if ranks <= gpus:
            yield alone
            yield replace(alone, draft="shared")
            if ranks < machine.cpu.usable_cores:
                yield replace(alone, draft="cpu", draft_cores=spare_cores(machine, ranks))
        if ranks < gpus:
            yield replace(alone, draft="gpu")


def _on_cores(target: ModelConfig, machine: Machine, cores: int) -> Iterator[Placement]:
    wholes = [Placement("cpu", 1, cores)]
    if cores >= _MANY_CORES:
        wholes.append(Placement("cpu", 1, cores // 2))
    nodes = len(machine.cpu.numa_nodes)
    if nodes > 1 and cores == machine.cpu.physical_cores and target.splits_over(nodes):
        wholes.append(Placement("cpu", nodes, cores // nodes))  # each rank reads its own node's memory
    for alone in wholes:
        yield alone
        yield replace(alone, draft="shared")
    for share in (8, 4, 2) if cores > 1 else ():
        own = max(1, min(cores // share, MOST_DRAFT_CORES))
        yield Placement("cpu", 1, cores - own, "cpu", own)
