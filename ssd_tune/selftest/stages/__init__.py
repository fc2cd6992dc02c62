"""One module for each stage, with `parts(scope) -> list[Part]`. Parts do not depend on each other."""

from typing import NamedTuple


class Stage(NamedTuple):
    processes: int
    """That share its parts on a GPU. Each compiles its own kernels, and a device fault ends only one."""
    turn: int
    """Stages of one turn run side by side. The processes of a timed stage run one at a time."""
    timed: bool = False


STAGES = {
    "machine": Stage(1, turn=0),
    "kernels": Stage(5, turn=1),
    "bits": Stage(9, turn=1),
    "formats": Stage(5, turn=1),
    "families": Stage(6, turn=1),
    "replay": Stage(1, turn=1),
    "modes": Stage(1, turn=1),
    "speed": Stage(3, turn=2, timed=True),
    "ranks": Stage(1, turn=3, timed=True),
    "search": Stage(1, turn=4, timed=True),
}
TURN_SECONDS = (40, 150, 90, 60, 120)
"""Each turn's share of the time limit. What a turn leaves goes to the next."""
