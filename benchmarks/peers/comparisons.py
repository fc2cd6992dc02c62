"""Who is timed against whom. A comparison holds one peer, since all of them would not fit in memory."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.peers.installation import Installation
from benchmarks.peers.runners import Runner, WorkerRunner
from benchmarks.peers.stages import Stage, Stages
from ssd_runtime.hardware.machine import Cpu
from ssd_runtime.spec import ModelSource

Setting = Mapping[str, str | int | float]
OURS = "ssd-tune"
TUNED, PLAIN = f"{OURS}, tuned", f"{OURS}, plain"
_MANY_CORES = 8


@dataclass(frozen=True)
class Contender:
    name: str
    """The engine, a comma, and how it runs. Contenders of one name share a sweep."""
    start: Callable[[Setting], Runner]
    setting: Setting = field(default_factory=dict)
    sweep: Sequence[Sequence[Setting]] = ()
    """Steps of changes to the setting. Each step's changes are timed in turn with the best so far."""
    swept_on: Stage | None = None
    speculates: bool = False


@dataclass(frozen=True)
class Comparison:
    name: str
    peers: Sequence[Contender]
    stages: Sequence[Stage]


@dataclass(frozen=True)
class Setup:
    """What a peer needs to plan its comparisons."""

    installation: Installation
    target: ModelSource
    draft: ModelSource | None
    cpu: Cpu
    stages: Stages

    @property
    def other_threads(self) -> list[Setting]:
        """The counts that may beat a thread for each core. Only many cores use up the memory's bandwidth."""
        cores = self.cpu.fast_cores
        counts = {self.cpu.usable_cores, cores // 2 if cores >= _MANY_CORES else cores}
        return [{"threads": count} for count in sorted(counts - {cores})]


def describe(setting: Setting) -> str:
    return " ".join(f"{key}={value}" for key, value in setting.items())


def ours(config: Path, installation: Installation, plain: bool) -> Contender:
    def start(setting: Setting) -> Runner:
        arguments, log = {"config": str(config), "plain": plain}, "ours-plain" if plain else "ours-tuned"
        same_code = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        return WorkerRunner(sys.executable, "run_ours", arguments, installation.log(log), same_code)

    return Contender(PLAIN if plain else TUNED, start, speculates=not plain)
