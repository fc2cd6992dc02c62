"""What a check is given and returns, and the scale on which checks grade a speed."""

from collections.abc import Iterator
from dataclasses import dataclass

from ssd_tune.bringup.facts import Facts
from ssd_tune.bringup.record import BringupRecord, CheckStatus, Finding, Level

MACHINE = "Machine"
Findings = Iterator[Finding]


@dataclass(frozen=True)
class Case:
    facts: Facts
    level: Level = "quick"
    expected_gpus: int | None = None
    baseline: BringupRecord | None = None


@dataclass(frozen=True)
class Floor:
    """The shares of some reference below which a speed warns and fails."""

    warn: float
    fail: float

    def grade(self, share: float, disturbed: bool) -> CheckStatus:
        """Returns the status of a share. A disturbed device is slow for a known reason, so it only warns."""
        if share < self.fail and not disturbed:
            return "fail"
        return "warn" if share < self.warn else "pass"

    def of(self, reference: str) -> str:
        return f"warn below {self.warn:.0%} of {reference}, fail below {self.fail:.0%}"
