"""`ssd-tune selftest`: one offline run that shows whether the GPU path works here."""

from dataclasses import dataclass
from pathlib import Path

from ssd_tune.cli.terminal import Terminal
from ssd_tune.selftest.command import run_and_record
from ssd_tune.selftest.result import summary


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: str = "cuda:0"
    """The GPU to test. cpu runs the same checks on the cpu back end, at small shapes."""
    stages: tuple[str, ...] = ()
    """Some of [machine,kernels,bits,formats,families,replay,modes,speed,ranks,search]; by default all."""
    out: Path | None = None
    """The file that each result is appended to, as a line of JSON. By default, a new temporary file."""


def run(settings: Settings, terminal: Terminal) -> int:
    show = terminal.note if terminal.json else terminal.show
    results = run_and_record(settings.device, settings.stages, settings.out, show, terminal.note)
    passed = all(result.passed for result in results)
    terminal.show(summary(results))
    terminal.document({"passed": passed, "results": results})
    return 0 if passed else 1
