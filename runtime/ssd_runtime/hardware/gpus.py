"""Reads the GPUs, and the links between them, from NVML."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pynvml

from ssd_runtime.hardware.machine import Gpu, GpuLink, Machine
from ssd_runtime.hardware.nvml import ask, handle_of, process_ids, session
from ssd_runtime.hardware.visibility import Board, VisibleDevice, visible_devices

_PCIE_LEVELS: dict[int, GpuLink] = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "pcie-switch",
    pynvml.NVML_TOPOLOGY_SINGLE: "pcie-switch",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "pcie-switch",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "pcie-host",
    pynvml.NVML_TOPOLOGY_NODE: "pcie-host",
    pynvml.NVML_TOPOLOGY_SYSTEM: "pcie-socket",
}


@dataclass(frozen=True)
class _Ports:
    handle: object
    bus: str
    on_switch: bool
    peers: frozenset[str]  # bus ids at the far ends of its live NVLinks


def probe_gpus(host: Machine) -> Machine:
    """Returns the machine with its GPUs, or with a note on why it has none."""
    notes = list(host.notes)
    with session() as problem:
        if problem is not None:
            return replace(host, notes=(*notes, problem))
        visible = visible_devices(_read_boards(notes), notes)
        gpus = tuple(_read_gpu(index, device) for index, device in enumerate(visible))
        links = _read_links([device.board for device in visible])
        driver = ask(pynvml.nvmlSystemGetDriverVersion)
        return Machine(host.cpu, host.memory, gpus, links, driver, tuple(notes))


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
    handle = handle_of(device.uuid)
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
        exclusive=ask(pynvml.nvmlDeviceGetComputeMode, handle) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
    )


def _read_links(boards: Sequence[Board]) -> tuple[tuple[GpuLink, ...], ...]:
    ports = [_read_ports(board) for board in boards]
    return tuple(tuple(_link(first, second) for second in ports) for first in ports)


def _read_ports(board: Board) -> _Ports:
    handle = ask(pynvml.nvmlDeviceGetHandleByIndex, board.nvml_index)
    live = [n for n in range(pynvml.NVML_NVLINK_MAX_LINKS) if ask(pynvml.nvmlDeviceGetNvLinkState, handle, n)]
    kinds = [ask(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, n) for n in live]
    ends = [ask(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, n) for n in live]
    peers = frozenset(end.busId for end in ends if end is not None)
    return _Ports(handle, board.bus, pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH in kinds, peers)


def _link(first: _Ports, second: _Ports) -> GpuLink:
    if first is second:
        return "unknown"
    if first.on_switch and second.on_switch:
        return "nvswitch"
    if second.bus in first.peers:
        return "nvlink"
    level = ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, first.handle, second.handle)
    return _PCIE_LEVELS.get(level, "unknown")
