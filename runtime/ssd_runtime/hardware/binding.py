"""Chooses this machine's devices for each role of a placement."""

from collections.abc import Iterator
from itertools import combinations

from ssd_runtime.errors import InputError
from ssd_runtime.hardware.assignment import Assignment, local_part
from ssd_runtime.hardware.key import HardwareKey, link_class
from ssd_runtime.hardware.machine import GIB, LINKS, Machine, counted
from ssd_runtime.hardware.memory import Needs
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.placement import Binding, Placement

__all__ = ["Assignment", "assign", "bind"]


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
        alike = ", the target's of one kind" * (len(machine.gpus) >= wanted)
        raise InputError(
            f'The placement "{placement}" needs {counted(wanted, "GPU")}{alike}, and this machine '
            f"has {machine}. {' '.join((*machine.notes, 'Show it more GPUs, or tune for this machine.'))}",
            "placement",
        )
    return min(choices, key=lambda choice: _drawbacks(choice, needs, prefer))


def bind(placement: Placement, machine: Machine | None = None, needs: Needs | None = None) -> Binding:
    return assign(placement, machine, needs).binding


def _choices(placement: Placement, machine: Machine) -> Iterator[Assignment]:
    for group in combinations(machine.gpus, local_part(placement).ranks * (placement.target == "gpu")):
        if len({gpu.name for gpu in group}) > 1:
            continue
        if placement.draft != "gpu":
            yield Assignment(placement, machine, group)
        else:
            yield from (
                Assignment(placement, machine, group, gpu) for gpu in machine.gpus if gpu not in group
            )


def _drawbacks(choice: Assignment, needs: Needs | None, prefer: HardwareKey | None) -> tuple[int, ...]:
    machine, target = choice.machine, choice.target_gpus
    weakest = machine.weakest_link(target)
    unlike = 0
    if prefer is not None:
        unlike += bool(target) and target[0].name != prefer.target.name
        unlike += link_class(choice) != prefer.link
        unlike += bool(choice.draft_gpu and prefer.draft and choice.draft_gpu.name != prefer.draft.name)
    return (
        unlike,
        needs is not None and choice.pages(needs) < needs.least_pages,
        sum(bool(gpu.processes) for gpu in choice.gpus),
        LINKS.index(weakest) if weakest else 0,
        -min((machine.room(gpu) // GIB for gpu in target), default=0),
        sum(LINKS.index(machine.link(*pair)) for pair in combinations(target, 2)),
        -(machine.room(choice.draft_gpu) // GIB) if choice.draft_gpu else 0,
    )
