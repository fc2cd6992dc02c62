"""Which of NVML's devices CUDA shows to this process, and in what order. NVML itself ignores both."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ssd_runtime.hardware import cuda_order


@dataclass(frozen=True)
class Board:
    """A physical GPU."""

    nvml_index: int
    uuid: str
    name: str
    bus: str
    capability: tuple[int, int] | None
    instances: tuple[str, ...] | None
    """The UUIDs of its MIG instances; None if MIG is off."""


@dataclass(frozen=True)
class VisibleDevice:
    board: Board
    uuid: str

    @property
    def mig(self) -> bool:
        return self.board.instances is not None


def visible_devices(boards: Sequence[Board], notes: list[str]) -> list[VisibleDevice]:
    """Returns the devices that CUDA shows, in its order. Appends to `notes` why any is left out."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    ordered = _cuda_order(boards, notes)
    if setting is None:
        devices = [device for board in ordered for device in _devices_of(board)]
    else:
        devices = _select(ordered, setting, notes)
        if boards and not devices:
            notes.append(f"CUDA_VISIBLE_DEVICES={setting!r} hides every GPU.")
    notes += [f"GPU {b.nvml_index} is in MIG mode but has no instance." for b in boards if b.instances == ()]
    instances = [device for device in devices if device.mig]
    if instances and len(devices) > 1:
        notes.append(
            f"With MIG an engine uses one instance and no other GPU: {instances[0].uuid}. "
            "Name another in CUDA_VISIBLE_DEVICES."
        )
    return instances[:1] or devices


def _devices_of(board: Board) -> list[VisibleDevice]:
    uuids = (board.uuid,) if board.instances is None else board.instances
    return [VisibleDevice(board, uuid) for uuid in uuids]


def _cuda_order(boards: Sequence[Board], notes: list[str]) -> list[Board]:
    """Sorts boards as CUDA does: the fastest kind first unless told otherwise, then by bus."""
    by_bus = sorted(boards, key=lambda board: board.bus)
    if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({board.name for board in boards}) < 2:
        return by_bus
    uuids = cuda_order.fastest_first()
    if set(uuids) == {board.uuid for board in boards}:
        return sorted(boards, key=lambda board: uuids.index(board.uuid))
    notes.append("CUDA's order of these unlike GPUs is a guess. Set CUDA_DEVICE_ORDER=PCI_BUS_ID to fix it.")
    return sorted(by_bus, key=lambda board: board.capability or (0, 0), reverse=True)


def _select(boards: Sequence[Board], setting: str, notes: list[str]) -> list[VisibleDevice]:
    """Applies CUDA_VISIBLE_DEVICES as CUDA does: an invalid entry ends the list, and a repeat voids it."""
    chosen: list[VisibleDevice] = []
    for entry in map(str.strip, setting.split(",") if setting.strip() else ()):
        named = _named(boards, entry)
        if not named:
            if chosen and entry:
                notes.append(f"CUDA_VISIBLE_DEVICES ends at {entry!r}, which names no single device.")
            break
        if named[0] in chosen:
            return []
        chosen += named
    return chosen


def _named(boards: Sequence[Board], entry: str) -> list[VisibleDevice]:
    """Returns the devices that an entry names, by number or by a unique prefix of a UUID."""
    if entry.isdecimal():
        return _devices_of(boards[int(entry)]) if int(entry) < len(boards) else []
    matches: list[list[VisibleDevice]] = []
    if entry.startswith("GPU-"):
        matches = [_devices_of(board) for board in boards if board.uuid.startswith(entry)]
    elif entry.startswith("MIG-"):
        matches = [[each] for board in boards for each in _devices_of(board) if each.uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 else []
