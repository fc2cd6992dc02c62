"""Machines that exist only as arithmetic, on a clock of their own, and searches on them.

They follow the runtime and published figures, and use nothing of the search's cost model or replay.
"""

from .machines import MACHINES
from .runner import SimulatedRunner
from .search import Simulation, chain_space, default_space, make_search, simulate, truth_of

__all__ = [
    "MACHINES",
    "SimulatedRunner",
    "Simulation",
    "chain_space",
    "default_space",
    "make_search",
    "simulate",
    "truth_of",
]
