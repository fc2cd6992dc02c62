"""Stand-in machines behind the real pynvml module's functions.

Subclass FakeNvml and add methods under pynvml's names to answer more queries. All others are refused.
"""

from dataclasses import dataclass, field
from types import SimpleNamespace
from uuid import NAMESPACE_OID, uuid5

import pynvml

from ssd_runtime.hardware import cuda_order, probe
from ssd_runtime.hardware.machine import GIB, Cpu, Gpu, Memory

H100 = "NVIDIA H100 80GB HBM3"
L40S = "NVIDIA L40S"
SWITCH = "switch"


def refuse(code=pynvml.NVML_ERROR_NOT_SUPPORTED):
    raise pynvml.NVMLError(code)


@dataclass(eq=False)
class FakeGpu:
    """Also serves as its own handle."""

    name: str = H100
    memory: int = 81559 * 2**20
    capability: tuple = (9, 0)
    processes: dict = field(default_factory=dict)  # pid -> bytes held
    nvlinks: list = field(default_factory=list)  # each link's far end: SWITCH, an NVML index, or None if dead
    socket: int = 0
    instances: list | None = None  # FakeGpus; None if MIG is off
    refused: set = field(default_factory=set)  # names of queries that it does not support
    lost: bool = False
    exclusive: bool = False
    millijoules: int = 0
    uuid: str = ""
    bus: str = ""


class FakeNvml:
    def __init__(self, gpus, init_error=None):
        self.gpus, self.init_error, self.sessions = list(gpus), init_error, 0
        self.cuda_order = None  # NVML indices as the CUDA driver lists them; None if it cannot say
        for index, gpu in enumerate(self.gpus):
            gpu.uuid = f"GPU-{uuid5(NAMESPACE_OID, str(index))}"
            gpu.bus = gpu.bus or f"00000000:{0x18 + 0x10 * index:02X}:00.0"
            for slot, instance in enumerate(gpu.instances or ()):
                instance.uuid = f"MIG-{uuid5(NAMESPACE_OID, f'{index}/{slot}')}"

    def nvmlInit(self):
        if self.init_error is not None:
            refuse(self.init_error)
        self.sessions += 1

    def nvmlShutdown(self):
        self.sessions -= 1

    def nvmlSystemGetDriverVersion(self):
        return "570.86.15"

    def nvmlDeviceGetCount(self):
        return len(self.gpus)

    def nvmlDeviceGetHandleByIndex(self, index):
        return refuse(pynvml.NVML_ERROR_GPU_IS_LOST) if self.gpus[index].lost else self.gpus[index]

    def nvmlDeviceGetHandleByUUID(self, uuid):
        devices = [device for gpu in self.gpus for device in (gpu, *(gpu.instances or ()))]
        return next((each for each in devices if each.uuid == uuid), None) or refuse(
            pynvml.NVML_ERROR_NOT_FOUND
        )

    def nvmlDeviceGetUUID(self, gpu):
        return gpu.uuid

    def nvmlDeviceGetName(self, gpu):
        return gpu.name

    def nvmlDeviceGetPciInfo(self, gpu):
        return SimpleNamespace(busId=gpu.bus)

    def nvmlDeviceGetCudaComputeCapability(self, gpu):
        return gpu.capability

    def nvmlDeviceGetMemoryInfo(self, gpu):
        if gpu.instances is not None:
            refuse(pynvml.NVML_ERROR_NO_PERMISSION)
        used = sum(gpu.processes.values())
        return SimpleNamespace(total=gpu.memory, used=used, free=gpu.memory - used)

    def nvmlDeviceGetComputeRunningProcesses(self, gpu):
        return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in gpu.processes.items()]

    def nvmlDeviceGetComputeMode(self, gpu):
        return pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS if gpu.exclusive else pynvml.NVML_COMPUTEMODE_DEFAULT

    def nvmlDeviceGetTotalEnergyConsumption(self, gpu):
        return gpu.millijoules if gpu in self.gpus else refuse()

    def nvmlDeviceGetMigMode(self, gpu):
        return [int(gpu.instances is not None)] * 2 if gpu.capability in ((8, 0), (9, 0)) else refuse()

    def nvmlDeviceGetMaxMigDeviceCount(self, gpu):
        return 7

    def nvmlDeviceGetMigDeviceHandleByIndex(self, gpu, slot):
        return gpu.instances[slot] if slot < len(gpu.instances) else refuse(pynvml.NVML_ERROR_NOT_FOUND)

    def nvmlDeviceGetNvLinkState(self, gpu, link):
        if link >= len(gpu.nvlinks):
            refuse(pynvml.NVML_ERROR_INVALID_ARGUMENT if gpu.nvlinks else pynvml.NVML_ERROR_NOT_SUPPORTED)
        return int(gpu.nvlinks[link] is not None)

    def nvmlDeviceGetNvLinkRemoteDeviceType(self, gpu, link):
        on_switch = gpu.nvlinks[link] == SWITCH
        return pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH if on_switch else pynvml.NVML_NVLINK_DEVICE_TYPE_GPU

    def nvmlDeviceGetNvLinkRemotePciInfo(self, gpu, link):
        end = gpu.nvlinks[link]
        return refuse() if end == SWITCH else SimpleNamespace(busId=self.gpus[end].bus)

    def nvmlDeviceGetTopologyCommonAncestor(self, first, second):
        return pynvml.NVML_TOPOLOGY_NODE if first.socket == second.socket else pynvml.NVML_TOPOLOGY_SYSTEM


def h100_node(count=8, kind=FakeNvml):
    return kind(FakeGpu(nvlinks=[SWITCH] * 18, socket=index // 4) for index in range(count))


def l40s_node(count=4, kind=FakeNvml):
    return kind(FakeGpu(L40S, 46068 * 2**20, (8, 9), socket=index // 2) for index in range(count))


def mig_node(instances=2, kind=FakeNvml):
    slices = [FakeGpu(f"{H100} MIG 3g.40gb", 40192 * 2**20) for _ in range(instances)]
    return kind([FakeGpu(instances=slices)])


def no_driver(kind=FakeNvml):
    return kind([], pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)


def install(monkeypatch, fake, *, visible=None, on_cpu=False):
    """`visible` is CUDA_VISIBLE_DEVICES. With `on_cpu`, roles that are given a GPU run on the CPU."""

    def answering(name):
        def query(*arguments):
            if name != "nvmlInit" and fake.sessions == 0:
                raise AssertionError(f"{name} was called outside an NVML session")
            if any(name in each.refused for each in arguments if isinstance(each, FakeGpu)):
                refuse()
            return getattr(fake, name)(*arguments) if hasattr(fake, name) else refuse()

        return query

    real = {name for name in dir(pynvml) if name.startswith(("nvmlDeviceGet", "nvmlSystemGet"))}
    for name in real | {name for name in dir(fake) if name.startswith("nvml")}:
        monkeypatch.setattr(pynvml, name, answering(name))  # fails on a name that pynvml lacks
    monkeypatch.setattr(
        cuda_order, "fastest_first", lambda: [fake.gpus[i].uuid for i in fake.cuda_order or ()]
    )
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if on_cpu:
        monkeypatch.setattr(Gpu, "device", "cpu")
    return fake


def install_host(monkeypatch, cores=64, memory_gib=512, name="Stand-in Xeon", **fields):
    """A processor and memory that do not depend on the machine that runs the tests."""
    cpu = Cpu(name, "x86_64", fields.pop("features", ("avx2",)), tuple(range(cores)), cores, **fields)
    monkeypatch.setattr(probe, "probe_cpu", lambda: cpu)
    monkeypatch.setattr(probe, "probe_memory", lambda: Memory(int(memory_gib * GIB), int(memory_gib * GIB)))
