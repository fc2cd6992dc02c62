"""The result of a bring-up: DIR/bringup.json, which a later run can take as its baseline."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from pydantic import TypeAdapter

from ssd_tune.bringup.facts import Facts
from ssd_tune.plan import Figures
from ssd_tune.results.versioned import read_versioned

FORMAT = 1
FILE_NAME = "bringup.json"

Level = Literal["quick", "full"]
CheckStatus = Literal["fail", "warn", "pass", "skipped"]
"""Worst first."""


def worst_status(*statuses: CheckStatus) -> CheckStatus:
    return min(statuses, key=get_args(CheckStatus).index)


@dataclass(frozen=True)
class Finding:
    subject: str
    """A device, a link, or the machine."""
    status: CheckStatus
    value: str
    threshold: str
    remedy: str


@dataclass(frozen=True)
class HealthCheck:
    name: str
    title: str
    status: CheckStatus
    """The worst status among its findings."""
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class ModelPrediction:
    """What to expect of one model. Its speeds are predictions, in tokens per second at batch 1."""

    model: str
    fits: bool
    placement: str | None = None
    mode: str | None = None
    speed: float | None = None
    plain_speed: float | None = None
    """The speed of AR, on AR's own best placement."""
    replicas: int | None = None
    node_speed: float | None = None
    command: str | None = None
    """What to run next."""
    reason: str | None = None
    """Why it does not fit."""


@dataclass(frozen=True)
class BringupRecord:
    format: int
    status: CheckStatus
    verdict: str
    created: str
    """ISO 8601, UTC."""
    command: str
    level: Level
    seconds: float
    checks: tuple[HealthCheck, ...]
    outlook: tuple[ModelPrediction, ...]
    outlook_basis: str
    """What the predictions rest on."""
    figures: Figures
    """The measured rates behind them, which `ssd-tune plan bringup=FILE` reads."""
    facts: Facts

    def findings(self, *statuses: CheckStatus) -> list[tuple[HealthCheck, Finding]]:
        """Returns the findings that have one of `statuses`, in that order, each with its check."""
        every = [(check, finding) for check in self.checks for finding in check.findings]
        return [pair for status in statuses for pair in every if pair[1].status == status]


def record_json(record: BringupRecord) -> str:
    return json.dumps(TypeAdapter(BringupRecord).dump_python(record, mode="json"), indent=1) + "\n"


def read_record(path: Path) -> BringupRecord:
    """Reads a bringup.json, given its path or the folder that holds it."""
    path = path / FILE_NAME if path.is_dir() else path
    remedy = f"Give the {FILE_NAME} that `ssd-tune bringup` wrote on a good machine."
    return read_versioned(path, BringupRecord, FORMAT, "bring-up record", remedy)
