"""The hardware key: the kind and count of the devices that a placement uses, and their class of link."""

from dataclasses import dataclass
from typing import Literal

from ssd_kernels.processor import sets_with
from ssd_runtime.hardware.assignment import Assignment
from ssd_runtime.hardware.machine import Cpu
from ssd_runtime.wording import counted

LinkClass = Literal["none", "nvlink", "pcie", "network", "unknown"]
_X86_LEVELS = ("avx512_bf16", "avx512f", "avx2")
_OLDER_ARM_LEVELS = ("sve", "asimd")  # older files name a feature, where newer ones name the instruction set


@dataclass(frozen=True)
class DeviceKey:
    kind: Literal["cpu", "gpu"]
    name: str
    count: int
    """GPUs or cores."""
    instructions: str | None = None
    """The vector instructions that the kernels use. Virtual machines give several generations one name."""

    def __str__(self) -> str:
        if self.kind == "gpu":
            return f"{self.count} x {self.name}"
        return f"{counted(self.count, 'core')} of {self.name} ({self.instructions})"


@dataclass(frozen=True)
class HardwareKey:
    target: DeviceKey
    link: LinkClass = "none"
    """The weakest between the target's GPUs."""
    draft: DeviceKey | None = None
    """The draft worker's devices."""

    def __str__(self) -> str:
        link = "" if self.link == "none" else f" over {self.link}"
        return f"{self.target}{link}" + (f" + {self.draft}" if self.draft else "")

    def differences(self, here: "HardwareKey") -> list[str]:
        parts = {
            "the target's devices": (self.target, here.target),
            "their link": (self.link, here.link),
            "the draft's devices": (self.draft, here.draft),
        }
        changed = {part: pair for part, pair in parts.items() if not _same(*pair)}
        return [f"{part}: tuned on {old}, here {new}" for part, (old, new) in changed.items()]


def _same(old: object, new: object) -> bool:
    if isinstance(old, DeviceKey) and isinstance(new, DeviceKey) and old.instructions in _OLDER_ARM_LEVELS:
        return (old.name, old.count) == (new.name, new.count)  # an Arm processor's name has its part number
    return old == new


def link_class(assignment: Assignment) -> LinkClass:
    if assignment.target_gpus and assignment.nodes > 1:
        return "network"
    link = assignment.machine.weakest_link(assignment.target_gpus)
    if link is None or link == "unknown":
        return link or "none"
    return "pcie" if link.startswith("pcie") else "nvlink"


def hardware_key(assignment: Assignment) -> HardwareKey:
    placement, machine, gpus = assignment.placement, assignment.machine, assignment.target_gpus
    cores = machine.cpu.usable_cores  # a machine with too few gets the key of those that it has
    if gpus:
        target = DeviceKey("gpu", gpus[0].name, placement.ranks)
    else:
        taken = min(assignment.local.ranks * placement.target_cores, cores)
        target, cores = _cpu_key(machine.cpu, taken * assignment.nodes), cores - taken
    draft = _cpu_key(machine.cpu, min(placement.draft_cores, cores)) if placement.draft == "cpu" else None
    if assignment.draft_gpu is not None:
        draft = DeviceKey("gpu", assignment.draft_gpu.name, 1)
    return HardwareKey(target, link_class(assignment), draft)


def _cpu_key(cpu: Cpu, cores: int) -> DeviceKey:
    levels = [*(level for level in _X86_LEVELS if level in cpu.features), *sets_with(cpu.features)]
    return DeviceKey("cpu", cpu.name, cores, levels[0])
