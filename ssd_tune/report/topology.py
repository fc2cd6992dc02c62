"""A machine as nested boxes: devices inside the link that joins them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from ssd_runtime.hardware.machine import LINKS, Gpu, GpuLink, Machine
from ssd_runtime.placement import Binding, Placement
from ssd_runtime.wording import counted
from ssd_tune.bringup.facts import LINK_NAMES, gpu_label
from ssd_tune.wording import runs

_FEW_CORES = 16
"""Up to this many are drawn one by one."""


@dataclass(frozen=True)
class Badge:
    name: str
    caption: str
    tone: str
    """A CSS class: a status or a role."""


@dataclass(frozen=True)
class Box:
    title: str
    boxes: tuple["Box", ...] = ()
    devices: tuple[Badge, ...] = ()
    fast: bool = False


def machine_in_brief(machine: Machine) -> str:
    names = [gpu.name for gpu in machine.gpus]
    gpus = [f"{names.count(name)} × {name}" for name in dict.fromkeys(names)]
    return ", ".join([*gpus, f"{counted(machine.cpu.usable_cores, 'core')} of {machine.cpu.name}"])


def gpu_boxes(machine: Machine, badge: Callable[[Gpu], Badge]) -> list[Box]:
    if len(machine.gpus) < 2:
        return [Box(gpu.name, devices=(badge(gpu),)) for gpu in machine.gpus]
    return [_nested(machine, machine.gpus, badge)]


def _nested(machine: Machine, gpus: Sequence[Gpu], badge: Callable[[Gpu], Badge]) -> Box:
    """Returns a box for the GPUs' weakest link, which holds a box for each group that better links join."""
    weakest = machine.weakest_link(gpus) or "unknown"
    groups = _linked_groups(machine, gpus, weakest)
    if len(groups) == 1:  # a ring or mesh, which has no nesting to show
        return Box(f"Mixed links, the weakest {LINK_NAMES[weakest]}", devices=tuple(map(badge, gpus)))
    return Box(
        "Unknown links" if weakest == "unknown" else LINK_NAMES[weakest],
        tuple(_nested(machine, group, badge) for group in groups if len(group) > 1),
        tuple(badge(group[0]) for group in groups if len(group) == 1),
        fast=weakest in ("nvswitch", "nvlink"),
    )


def _linked_groups(machine: Machine, gpus: Sequence[Gpu], weakest: GpuLink) -> list[list[Gpu]]:
    better = LINKS[: LINKS.index(weakest)]
    groups: list[list[Gpu]] = []
    for gpu in gpus:
        joined = [group for group in groups if any(machine.link(gpu, each) in better for each in group)]
        groups = [group for group in groups if group not in joined]
        groups.append([*(each for group in joined for each in group), gpu])
    return groups


def placed_on(machine: Machine, binding: Binding | None, placement: Placement | None) -> list[Box]:
    """Returns the machine's boxes, with each device labelled by its role in one engine."""
    roles: dict[str | int, tuple[str, str]] = {}  # a GPU's torch name or a core's number -> caption, tone
    if binding:
        for rank, device in enumerate(binding.ranks):
            caption = f"target rank {rank}" if len(binding.ranks) > 1 else "target"
            if rank == 0 and placement is not None and placement.draft == "shared":
                caption += " + draft"
            role = caption, "target"
            roles |= dict.fromkeys(device.cores if device.name == "cpu" else (device.name,), role)
        if draft := binding.draft:
            roles |= dict.fromkeys(draft.cores if draft.name == "cpu" else (draft.name,), ("draft", "draft"))
    boxes = gpu_boxes(machine, lambda gpu: Badge(gpu_label(gpu), *roles.get(gpu.device, ("free", "skipped"))))
    uses_cores = any(isinstance(key, int) for key in roles)
    return boxes + (_core_boxes(machine, roles) if uses_cores or not boxes else [])


def _core_boxes(machine: Machine, roles: Mapping[str | int, tuple[str, str]]) -> list[Box]:
    cpu = machine.cpu

    def role(core: int) -> tuple[str, str]:
        return roles.get(core, ("free", "skipped"))

    def badges(cores: Sequence[int]) -> tuple[Badge, ...]:
        if len(cpu.cores) <= _FEW_CORES:
            return tuple(Badge(f"Core {core}", *role(core)) for core in sorted(cores))
        groups = groupby(sorted(cores, key=lambda core: (role(core)[0] == "free", role(core))), role)
        members = {each: list(group) for each, group in groups}
        return tuple(Badge(f"Core{'s' * (len(own) > 1)} {runs(own)}", *each) for each, own in members.items())

    if len(cpu.numa_nodes) < 2:
        return [Box(cpu.name, devices=badges(cpu.cores))]
    nodes = (Box(f"NUMA node {number}", devices=badges(node)) for number, node in enumerate(cpu.numa_nodes))
    return [Box(cpu.name, tuple(nodes))]
