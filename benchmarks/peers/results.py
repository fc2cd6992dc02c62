"""What has been measured so far, kept on disk, and the figures that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from benchmarks.peers.course import Sizes
from benchmarks.peers.engines import PLAIN, TUNED
from benchmarks.peers.heats import Entry, Heat
from benchmarks.peers.limit import Limit
from ssd_runtime.files.atomic import write_atomically


@dataclass(frozen=True)
class Figure:
    """All rounds together, with the lowest and the highest round."""

    value: float
    low: float
    high: float

    def text(self, digits: int = 1, unit: str = "") -> str:
        spread = f" ({self.low:.{digits}f}–{self.high:.{digits}f})" if self.low != self.high else ""
        return f"{self.value:.{digits}f}{unit}{spread}"


@dataclass
class Results:
    key: str
    """Of the config, the prompts and the machine. Heats are kept together only under one key."""
    hardware: str
    config: str
    workload: str
    sizes: Sizes
    limit: Limit | None
    heats: dict[str, Heat] = field(default_factory=dict)

    @classmethod
    def read(cls, file: Path) -> "Results | None":
        try:
            return TypeAdapter(cls).validate_json(file.read_bytes())
        except (OSError, ValidationError):
            return None

    def write(self, file: Path) -> None:
        write_atomically(file, TypeAdapter(Results).dump_json(self, indent=1))

    @property
    def entries(self) -> dict[str, Entry]:
        """Ours first, with the rounds of every heat."""
        tuned = [heat.entries[TUNED] for heat in self.heats.values()]
        stages = {stage for entry in tuned for stage in entry.runs}
        runs = {stage: [run for entry in tuned for run in entry.runs.get(stage, [])] for stage in stages}
        others = {name: entry for heat in self.heats.values() for name, entry in heat.entries.items()}
        ours = {TUNED: Entry(tuned[0].version, runs=runs)} if tuned else {}
        return ours | {name: others[name] for name in sorted(others, key=PLAIN.__ne__) if name != TUNED}

    def speed(self, entry: Entry, stage: str) -> Figure | None:
        work = [(tokens, seconds) for tokens, seconds in self._work(entry, stage) if tokens]
        if not work:
            return None
        speeds = [tokens / seconds for tokens, seconds in work]
        return Figure(_pooled(work), min(speeds), max(speeds))

    def ratio(self, ours: str, peer: str, stage: str) -> Figure | None:
        """Of two contenders that took turns in one heat, round by round."""
        for heat in self.heats.values():
            if {ours, peer} <= heat.entries.keys():
                works = (self._work(heat.entries[name], stage) for name in (ours, peer))
                if pairs := [(a, b) for a, b in zip(*works, strict=False) if a[0] and b[0]]:
                    ratios = [_pooled([a]) / _pooled([b]) for a, b in pairs]
                    value = _pooled([a for a, _ in pairs]) / _pooled([b for _, b in pairs])
                    return Figure(value, min(ratios), max(ratios))
        return None

    def closest(self, ours: str, peers: Sequence[str], stage: str) -> tuple[str, Figure] | None:
        """The peer against which we look worst."""
        ratios = [(peer, ratio) for peer in peers if (ratio := self.ratio(ours, peer, stage))]
        return min(ratios, key=lambda pair: pair[1].value, default=None)

    def _work(self, entry: Entry, stage: str) -> list[tuple[int, float]]:
        runs = entry.runs.get(stage, [])
        if stage == "decode":
            return [(run.decode_tokens, run.decode_seconds) for run in runs]
        return [
            (self.sizes.prefill_tokens if stage == "prefill" else run.tokens, run.seconds) for run in runs
        ]


def _pooled(work: Sequence[tuple[int, float]]) -> float:
    return sum(tokens for tokens, _ in work) / sum(seconds for _, seconds in work)
