"""`ssd-tune selftest`: one offline run that shows whether the GPU path works here."""

from dataclasses import dataclass

from ssd_tune.cli.terminal import Terminal
from ssd_tune.selftest import run_selftest
from ssd_tune.selftest.result import SelftestResult, summary


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: str = "cuda:0"
    """The GPU to test. cpu runs the same checks on the cpu back end, at small shapes."""
    stages: tuple[str, ...] = ()
    """Some of [kernels,bits,replay,modes,speed,search]; by default all."""


def run(settings: Settings, terminal: Terminal) -> int:
    def show(result: SelftestResult) -> None:
        (terminal.note if terminal.json else terminal.show)(str(result))

    terminal.note(f"Testing {settings.device}. This takes up to 8 minutes.")
    results = run_selftest(settings.device, stages=settings.stages, on_result=show)
    passed = all(result.passed for result in results)
    terminal.show(summary(results))
    terminal.document({"passed": passed, "results": results})
    return 0 if passed else 1
