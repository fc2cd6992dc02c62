"""The record of a whole search: DIR/report.json, from which the HTML report is drawn.

A part is empty where its pass was skipped or cut short. The record holds no prompt text and no password.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from ssd_runtime.files.atomic import write_atomically
from ssd_runtime.hardware.machine import Machine
from ssd_runtime.placement import Binding, Placement
from ssd_runtime.policy import Strategy
from ssd_tune.measure import Interval
from ssd_tune.results.evidence import Evidence
from ssd_tune.results.versioned import read_versioned

FORMAT = 1
FILE_NAME = "report.json"

FailureKind = Literal["crashed", "hung", "out_of_memory", "invalid"]


@dataclass(frozen=True)
class TrialRecord:
    number: int
    seconds: float
    """Since the search began, when the trial ended."""
    placement: Placement
    draft: str | None
    strategy: Strategy
    label: str
    concurrency: int
    state: Literal["complete"] | FailureKind
    tiles: str = "tuned"
    measured: float | None = None
    """Tokens per second: the trial's seconds per round with the trace's tokens per round."""
    raw: float | None = None
    """The trial's own tokens over its own seconds."""
    predicted: float | None = None
    """By the cost model, before the trial ran."""
    cause: str | None = None


@dataclass(frozen=True)
class HitCurve:
    """From replaying the trace."""

    fan_out: str
    draft_length: int
    budgets: tuple[int, ...]
    hit_rates: tuple[float, ...]
    exact: bool


@dataclass(frozen=True)
class TraceSummary:
    """What the trace shows of the winner's draft, or of the best one if AR won."""

    draft: str
    tokens: int
    acceptance_by_position: tuple[float, ...]
    """Entry k: the share of rounds that accept drafted token k + 1 (and so all before it)."""
    geometric_a: float
    geometric_r: float
    hit_curves: tuple[HitCurve, ...] = ()


@dataclass(frozen=True)
class SurfacePoint:
    """Predicted speed at the lowest concurrency, on the mode's best placement. SD has a budget of 0."""

    mode: Literal["sd", "ssd"]
    draft_length: int
    fan_out_budget: int
    predicted: float


@dataclass(frozen=True)
class TileGain:
    model: Literal["target", "draft"]
    shape: str
    rows: int
    default_seconds: float
    tuned_seconds: float
    speedup: Interval | None = None
    """The default's seconds over the tuned tile's, timed in turn. None where the default was kept."""


@dataclass(frozen=True)
class TimelineSpan:
    track: str
    """Either "target" or "draft"."""
    name: str
    start: float
    """Seconds from the first span's start."""
    end: float
    miss: bool = False


@dataclass(frozen=True)
class Timeline:
    """A few rounds of the winner, or of the best SSD where AR wins."""

    label: str
    spans: tuple[TimelineSpan, ...]


@dataclass(frozen=True)
class SearchRecord:
    created: str
    """ISO 8601, UTC."""
    command: str
    """Reproduces the search."""
    target: str
    drafts: tuple[str, ...]
    random_weights: bool
    machine: Machine
    budget_seconds: float
    evidence: Evidence
    """The verdict, the contenders and the warnings, as the frozen file holds them."""
    config_path: str | None = None
    """The frozen file; None if nothing could be frozen."""
    binding: Binding | None = None
    """The winner's devices."""
    limits_met: bool | None = None
    """None if the objective sets no limit, or if the winner was not timed against it."""
    interrupted: bool = False
    trials: tuple[TrialRecord, ...] = ()
    importances: dict[str, float] = field(default_factory=dict)
    cost_model_error: float | None = None
    """The median of |predicted / measured - 1| over the candidates, each predicted before its first trial."""
    trace: TraceSummary | None = None
    surface: tuple[SurfacePoint, ...] = ()
    tile_gains: tuple[TileGain, ...] = ()
    timeline: Timeline | None = None
    nondeterministic_gain: float | None = None
    """The predicted ratio of speeds with deterministic=false; 1.0 where it frees nothing."""
    pass_seconds: dict[str, float] = field(default_factory=dict)
    vllm_flags: str | None = None
    """The nearest equivalent of an AR or SD winner. Not measured."""
    format: int = FORMAT
    vllm_obstacle: str | None = None
    """Why there is no equivalent."""
    acceptance: float | None = None
    """The rate that was imposed on random weights."""
    vllm_difference: str | None = None
    """How `vllm_flags` differs from the winner."""
    suggested_draft: str | None = None
    """For a search with no draft: one that a preset pairs with such a target."""


def record_json(record: SearchRecord) -> str:
    return TypeAdapter(SearchRecord).dump_json(record, indent=1).decode()


def write_record(record: SearchRecord, folder: Path) -> Path:
    write_atomically(folder / FILE_NAME, record_json(record) + "\n")
    return folder / FILE_NAME


def read_record(path: Path) -> SearchRecord:
    """Reads a search's report.json, given its path or the folder that holds it."""
    path = path / FILE_NAME if path.is_dir() else path
    remedy = "Give the folder that `ssd-tune search` wrote, or search again."
    return read_versioned(path, SearchRecord, FORMAT, "search record", remedy)
