"""Reads the processor and the memory that this process may use."""

import os
import platform
from pathlib import Path

from ssd_kernels.processor import describe_processor
from ssd_kernels.system import read_system_file
from ssd_runtime.hardware.cgroups import cpu_quota, memory_limits
from ssd_runtime.hardware.machine import Cpu, Memory

_VECTOR_FEATURES = (
    *("avx", "avx2", "fma", "f16c", "avx_vnni"),
    *("avx512f", "avx512bw", "avx512vl", "avx512_vnni", "avx512_bf16", "avx512_fp16", "amx_bf16", "amx_int8"),
    *("asimd", "asimddp", "i8mm", "bf16", "sve", "sve2"),
)


def probe_cpu(root: Path = Path("/")) -> Cpu:
    name, flags = describe_processor(root)
    features = tuple(feature for feature in _VECTOR_FEATURES if feature in flags)
    affinity = getattr(os, "sched_getaffinity", None)
    if affinity is None:
        import psutil

        cores = tuple(range(os.cpu_count() or 1))
        physical = psutil.cpu_count(logical=False) or len(cores)
        return Cpu(name, platform.machine(), features, cores, physical, can_pin=False)
    allowed = set(affinity(0))
    system = root / "sys/devices/system"
    listed = (_core_list(path) & allowed for path in system.glob("node/node*/cpulist"))
    nodes = tuple(sorted(tuple(sorted(node)) for node in listed if node))
    node_of = {core: number for number, node in enumerate(nodes) for core in node}
    siblings_before = {}
    for core in allowed:
        siblings = _core_list(system / f"cpu/cpu{core}/topology/thread_siblings_list") & allowed
        siblings_before[core] = sum(1 for other in siblings if other < core)
    cores = tuple(sorted(allowed, key=lambda core: (siblings_before[core], node_of.get(core, 0), core)))
    physical = list(siblings_before.values()).count(0)
    return Cpu(name, platform.machine(), features, cores, physical, nodes, cpu_quota(root))


def probe_memory(root: Path = Path("/")) -> Memory:
    import psutil  # an engine with a given binding does not need it

    system, groups = psutil.virtual_memory(), list(memory_limits(root))
    available = min([system.available, *(free for _, free in groups)])
    return Memory(system.total, available, min((limit for limit, _ in groups), default=None))


def _core_list(path: Path) -> set[int]:
    """Reads a list of cores in Linux's form, such as 0-3,8."""
    spans = (span.split("-") for span in read_system_file(path).split(",") if span)
    return {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}
