"""The placements worth trying on a machine, before memory is counted."""

from collections.abc import Iterator
from dataclasses import replace

from ssd_runtime.hardware.defaults import MOST_DRAFT_CORES, gpu_targets, with_draft_worker
from ssd_runtime.hardware.job import current_job
from ssd_runtime.hardware.machine import Machine
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.placement import Placement

_MANY_CORES = 8  # from here on, half the cores may already fill the memory bus


def possible_placements(
    target: ModelConfig, drafted: bool, machine: Machine, max_devices: int | None = None
) -> list[Placement]:
    """Returns the placements on at most `max_devices` GPUs, or cores on a machine with none."""
    if machine.gpus:
        found = _on_gpus(target, machine)
    else:
        found = _on_cores(target, machine, min(machine.cpu.fast_cores, max_devices or machine.cpu.fast_cores))
    capped = (each for each in found if max_devices is None or each.devices <= max_devices)
    return list(dict.fromkeys(each for each in capped if drafted or each.draft == "none"))


def _on_gpus(target: ModelConfig, machine: Machine) -> Iterator[Placement]:
    for alone in gpu_targets(target, machine):
        yield from (alone, replace(alone, draft="shared"), *with_draft_worker(alone, machine))


def _on_cores(target: ModelConfig, machine: Machine, cores: int) -> Iterator[Placement]:
    wholes = [Placement("cpu", 1, cores)]
    if cores >= _MANY_CORES:
        wholes.append(Placement("cpu", 1, cores // 2))
    nodes = len(machine.cpu.numa_nodes)
    if nodes > 1 and cores == machine.cpu.physical_cores and target.splits_over(nodes):
        wholes.append(Placement("cpu", nodes, cores // nodes))  # each rank reads its own node's memory
    job = current_job()
    if job and job.nodes > 1 and target.splits_over(job.size):
        wholes.append(Placement("cpu", job.size, max(1, cores // job.local_size)))
    for alone in wholes:
        yield alone
        yield replace(alone, draft="shared")
    if cores > 1:
        for share in (8, 4, 2):
            own = max(1, min(cores // share, MOST_DRAFT_CORES))
            yield Placement("cpu", 1, cores - own, "cpu", own)
