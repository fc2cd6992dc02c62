"""What a benchmark measured against its target, and the exit status that follows."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.tables import print_table
from ssd_runtime import EngineError, InputError


@dataclass(frozen=True)
class Finding:
    what: str
    measured: str
    target: str = ""
    met: bool = True


def print_findings(findings: Callable[[Path], Iterable[Finding]]) -> int:
    """Gives `findings` a scratch folder, prints each as it comes, and returns the exit status.

    A function that returns a list may print tables of its own first.
    """
    missed = False

    def rows(found: Iterable[Finding]) -> Iterator[tuple[str, ...]]:
        nonlocal missed
        for each in found:
            missed |= not each.met
            verdict = "met" if each.met else "MISSED"
            yield each.what, each.measured, each.target, verdict if each.target else ""

    try:
        with TemporaryDirectory() as scratch:
            print_table(("", "Measured", "Target", ""), rows(findings(Path(scratch))))
    except (InputError, EngineError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 1 if missed else 0
