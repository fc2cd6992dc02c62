"""What the self-test finds."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

StageStatus = Literal["pass", "fail", "skip", "info"]


class StageResult(NamedTuple):
    name: str
    status: StageStatus
    detail: str


Part = Callable[[], Iterator[StageResult]]


def pass_or_fail(name: str, passed: bool, detail: str) -> StageResult:
    return StageResult(name, "pass" if passed else "fail", detail)


def last_lines(stderr: bytes) -> str:
    return "\n".join(stderr.decode(errors="replace").strip().splitlines()[-12:])


@dataclass(frozen=True)
class SelftestResult:
    stage: str
    name: str
    status: StageStatus
    """`info` is a measurement, including a speed target that was missed."""
    detail: str
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return self.status != "fail"

    def __str__(self) -> str:
        return f"{self.status.upper():4}  {self.stage:7}  {self.name}: {self.detail}"


def summary(results: Sequence[SelftestResult]) -> str:
    counts = Counter(result.status for result in results)
    return f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped."
