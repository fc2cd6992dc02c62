"""How each pair of GPUs is joined."""

from collections.abc import Sequence
from dataclasses import dataclass

import pynvml

from ssd_runtime.hardware.machine import GpuLink
from ssd_runtime.hardware.nvml import ask
from ssd_runtime.hardware.visibility import Board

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


def read_links(boards: Sequence[Board]) -> tuple[tuple[GpuLink, ...], ...]:
    """Returns the link between each pair of boards. Needs an NVML session."""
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
