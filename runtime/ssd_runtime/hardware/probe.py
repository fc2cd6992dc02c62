"""Takes a snapshot of this machine."""

import os

import pynvml

from ssd_runtime.hardware.host import probe_cpu, probe_memory
from ssd_runtime.hardware.machine import Gpu, Machine
from ssd_runtime.hardware.nvml import ask, process_ids, session
from ssd_runtime.hardware.topology import read_links
from ssd_runtime.hardware.visibility import Board, VisibleDevice, visible_devices

UNPINNED = "This system cannot pin threads to cores, so they run unpinned and timings vary more."


def probe_machine() -> Machine:
    cpu, memory = probe_cpu(), probe_memory()
    notes = [] if cpu.can_pin else [UNPINNED]
    with session() as problem:
        if problem is not None:
            return Machine(cpu, memory, notes=(*notes, problem))
        visible = visible_devices(_read_boards(notes), notes)
        gpus = tuple(_read_gpu(index, device) for index, device in enumerate(visible))
        links = read_links([device.board for device in visible])
        return Machine(cpu, memory, gpus, links, ask(pynvml.nvmlSystemGetDriverVersion), tuple(notes))


def _read_boards(notes: list[str]) -> list[Board]:
    boards = []
    for index in range(ask(pynvml.nvmlDeviceGetCount) or 0):
        handle = ask(pynvml.nvmlDeviceGetHandleByIndex, index)
        uuid = ask(pynvml.nvmlDeviceGetUUID, handle)
        if uuid is None:
            notes.append(f"GPU {index} does not answer: it has failed, or this process may not use it.")
            continue
        pci = ask(pynvml.nvmlDeviceGetPciInfo, handle)
        name = ask(pynvml.nvmlDeviceGetName, handle) or "unknown"
        capability = ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
        bus = "unknown" if pci is None else pci.busId
        boards.append(Board(index, uuid, name, bus, capability, _mig_instances(handle)))
    return boards


def _mig_instances(handle: object) -> tuple[str, ...] | None:
    modes = ask(pynvml.nvmlDeviceGetMigMode, handle)  # current, pending
    if modes is None or modes[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return None
    slots = range(ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    instances = (ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots)
    return tuple(filter(None, (ask(pynvml.nvmlDeviceGetUUID, instance) for instance in instances)))


def _read_gpu(index: int, device: VisibleDevice) -> Gpu:
    handle = ask(pynvml.nvmlDeviceGetHandleByUUID, device.uuid)
    memory, running = ask(pynvml.nvmlDeviceGetMemoryInfo, handle), process_ids(handle)
    return Gpu(
        index=index,
        uuid=device.uuid,
        name=ask(pynvml.nvmlDeviceGetName, handle) or device.board.name,
        memory_total=None if memory is None else memory.total,
        memory_free=None if memory is None else memory.free,
        nvml_index=device.board.nvml_index,
        capability=device.board.capability,
        mig=device.mig,
        processes=None if running is None else tuple(pid for pid in running if pid != os.getpid()),
    )
