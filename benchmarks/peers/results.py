"""What has been measured in one precision, kept on disk, and the ratios that follow from it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from benchmarks.peers.comparisons import OURS, PLAIN, Setting
from benchmarks.peers.runners import Run
from benchmarks.peers.stages import Kind
from ssd_runtime.files.atomic import write_atomically
from ssd_tune.measure.estimate import Estimate, Interval


def speed(runs: Sequence[Run], kind: Kind) -> float:
    """Returns the tok/s of all the runs together, or 0 if every answer ended at its first token."""
    tokens, seconds = map(sum, zip(*(run.work(kind) for run in runs), strict=True))
    return tokens / seconds if tokens else 0.0


@dataclass(frozen=True)
class Sweep:
    best: Setting
    steps: list[dict[str, float]]
    """The tok/s of the settings that took turns in each step."""


@dataclass(frozen=True)
class Entry:
    """One contender's part in a comparison."""

    name: str
    version: str
    setting: str
    speculates: bool
    huge_pages: float
    """Their share of the process's anonymous memory, once it had loaded."""
    runs: dict[Kind, list[Run]] = field(default_factory=dict)

    @property
    def engine(self) -> str:
        return self.name.partition(",")[0]


@dataclass(frozen=True)
class Pair:
    """Two entries of one comparison, in one stage."""

    ours: Entry
    theirs: Entry
    kind: Kind

    @property
    def speeds(self) -> tuple[float, float]:
        return speed(self.ours.runs[self.kind], self.kind), speed(self.theirs.runs[self.kind], self.kind)

    @property
    def ratio(self) -> float:
        return self.speeds[0] / self.speeds[1]

    @property
    def rounds(self) -> list[tuple[Run, Run]]:
        return list(zip(self.ours.runs[self.kind], self.theirs.runs[self.kind], strict=True))

    @property
    def round_ratios(self) -> list[float]:
        speeds = ((speed([a], self.kind), speed([b], self.kind)) for a, b in self.rounds)
        return [a / b for a, b in speeds if a and b]

    @property
    def interval(self) -> Interval:
        """The ratio's 95% interval, from the spread of its rounds."""
        logs = list(map(math.log, self.round_ratios))
        if len(logs) < 2:
            return Interval(self.ratio, None, None)
        error = statistics.stdev(logs) / math.sqrt(len(logs))
        return Estimate(math.log(self.ratio), error, 0.0, len(logs), math.inf).interval


@dataclass
class Results:
    key: str
    """A digest of the config, the prompts, the machine and the peers' versions."""
    precision: str
    config: str
    """Our config, in words."""
    date: str = field(default_factory=lambda: datetime.now(UTC).date().isoformat())
    seconds: float = 0.0
    sweeps: dict[str, Sweep] = field(default_factory=dict)
    comparisons: dict[str, dict[str, Entry]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def resumed(self, file: Path) -> "Results":
        """Returns the file's results if they have the same key, and otherwise these."""
        try:
            earlier = TypeAdapter(Results).validate_json(file.read_bytes())
        except (FileNotFoundError, ValidationError):
            return self
        return earlier if earlier.key == self.key else self

    def write(self, file: Path) -> None:
        write_atomically(file, TypeAdapter(Results).dump_json(self, indent=1))

    @property
    def entries(self) -> list[Entry]:
        return [entry for comparison in self.comparisons.values() for entry in comparison.values()]

    def pairs(self, ours: str, kind: Kind) -> list[Pair]:
        """Pairs one of our rows with each row that took turns with it, from the lowest ratio up."""
        found = [
            Pair(entries[ours], other, kind)
            for entries in self.comparisons.values()
            for other in entries.values()
            if ours in entries and other.name != ours and kind in other.runs
        ]
        return sorted((each for each in found if each.round_ratios), key=lambda each: each.ratio)

    def against_peers(self, ours: str, kind: Kind) -> list[Pair]:
        """The fastest peer comes first. Our plain decoding meets only theirs."""
        peers = [each for each in self.pairs(ours, kind) if each.theirs.engine != OURS]
        return [each for each in peers if not (ours == PLAIN and each.theirs.speculates)]
