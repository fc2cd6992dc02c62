"""The table of findings, and its lines."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ssd_runtime import EngineError, InputError


@dataclass(frozen=True)
class Finding:
    what: str
    measured: str
    target: str = ""
    met: bool = True

    @property
    def row(self) -> str:
        verdict = ("met" if self.met else "MISSED") if self.target else ""
        return f"| {self.what} | {self.measured} | {self.target} | {verdict} |"


def print_findings(findings: Callable[[Path], Iterable[Finding]]) -> int:
    """Gives `findings` a scratch folder, prints each as it comes, and returns the exit status."""
    missed = False
    print("| | Measured | Target | |\n|---|---|---|---|", flush=True)
    try:
        with TemporaryDirectory() as scratch:
            for finding in findings(Path(scratch)):
                print(finding.row, flush=True)
                missed |= not finding.met
    except (InputError, EngineError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 1 if missed else 0
