"""Takes a snapshot of this machine: its processor, memory, GPUs and the links between them."""

from ssd_runtime.hardware.host import probe_cpu, probe_memory
from ssd_runtime.hardware.machine import Machine

UNPINNED = "This system cannot pin threads to cores, so they run unpinned and timings vary more."


def probe_machine() -> Machine:
    from ssd_runtime.hardware.gpus import probe_gpus  # an engine with a given binding needs no pynvml

    cpu = probe_cpu()
    return probe_gpus(Machine(cpu, probe_memory(), notes=() if cpu.can_pin else (UNPINNED,)))
