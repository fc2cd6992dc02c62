"""Chooses this machine's devices for each role of a placement."""

from collections.abc import Iterator
from itertools import combinations

from ssd_runtime.errors import InputError
from ssd_runtime.hardware.assignment import Assignment, local_part
from ssd_runtime.hardware.key import HardwareKey, link_class
from ssd_runtime.hardware.machine import GIB, LINKS, Machine
from ssd_runtime.hardware.memory import Needs
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.placement import Placement
from ssd_runtime.wording import counted

__all__ = ["Assignment", "assign"]


def assign(
    placement: Placement,
    machine: Machine | None = None,
    needs: Needs | None = None,
    prefer: HardwareKey | None = None,
) -> Assignment:
    """Chooses GPUs that match `prefer`, then that have room, are idle, and are best linked, in that order."""
    machine = machine or probe_machine()
    choices = list(_choices(placement, machine))
    if not choices:
        wanted = local_part(placement).gpus
        alike = ", the target's of one kind" if len(machine.gpus) >= wanted else ""
        advice = " ".join((*machine.notes, "Show it more GPUs, or tune for this machine."))
        raise InputError(
            f'The placement "{placement}" needs {counted(wanted, "GPU")}{alike}, and this machine '
            f"has {machine}. {advice}",
            "placement",
        )
    return min(choices, key=lambda choice: _sort_key(choice, needs, prefer))


def _choices(placement: Placement, machine: Machine) -> Iterator[Assignment]:
    target_gpus = local_part(placement).ranks if placement.target == "gpu" else 0
    for group in combinations(machine.gpus, target_gpus):
        if len({gpu.name for gpu in group}) > 1:
            continue
        spare = [gpu for gpu in machine.gpus if gpu not in group]
        for draft_gpu in spare if placement.draft == "gpu" else [None]:
            yield Assignment(placement, machine, group, draft_gpu)


def _sort_key(choice: Assignment, needs: Needs | None, prefer: HardwareKey | None) -> tuple[int, ...]:
    machine, target = choice.machine, choice.target_gpus
    weakest = machine.weakest_link(target)
    mismatches = []
    if prefer is not None:
        other_target = bool(target) and target[0].name != prefer.target.name
        other_draft = bool(choice.draft_gpu and prefer.draft and choice.draft_gpu.name != prefer.draft.name)
        mismatches = [other_target, other_draft, link_class(choice) != prefer.link]
    return (
        mismatches.count(True),
        needs is not None and choice.pages(needs) < needs.least_pages,
        sum(1 for gpu in choice.gpus if gpu.processes),
        LINKS.index(weakest) if weakest else 0,
        -min((machine.room(gpu) // GIB for gpu in target), default=0),
        sum(LINKS.index(machine.link(*pair)) for pair in combinations(target, 2)),
        -(machine.room(choice.draft_gpu) // GIB) if choice.draft_gpu else 0,
    )
