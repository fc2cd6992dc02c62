"""`ssd-tune verify`: does a tuned config still hold on this machine?"""

from dataclasses import dataclass
from typing import Annotated

from rich.text import Text

from ssd_runtime.validation import check_number
from ssd_tune.cli.config_settings import ConfigSettings
from ssd_tune.cli.terminal import Terminal
from ssd_tune.settings import Group
from ssd_tune.workloads import WorkloadSettings

_STYLES = {"pass": "green", "warn": "bold yellow", "fail": "bold red", "skipped": "yellow"}


@dataclass(frozen=True, kw_only=True)
class Settings(ConfigSettings):
    workload: Annotated[WorkloadSettings | None, Group()] = None
    """The prompts; by default the built-in ones that were tuned on. Their length, temperature and
    concurrency are the file's."""
    tolerance: float = 0.15
    """The share of the recorded speed that may be lost."""
    rounds: int | None = None
    """Timed runs at each concurrency. By default, as in the search, or else 6."""

    def __post_init__(self) -> None:
        check_number("tolerance", self.tolerance, 0, 0.99)
        if self.rounds is not None:
            check_number("rounds", self.rounds, 1, 1000, whole=True)


def run(settings: Settings, terminal: Terminal) -> int:
    from ssd_runtime.frozen import read_frozen
    from ssd_runtime.frozen.waivers import parse_waivers
    from ssd_tune.compare.rounds import choose_workload
    from ssd_tune.compare.verify import VerifyCheck, check_machine, check_running

    selection = settings.selection()
    selection["allow"] = sorted(parse_waivers(selection["allow"]) | {"random_weights"})
    if not settings.config.is_dir():
        read_frozen(settings.config, allow=selection["allow"])  # a damaged file is bad input, not a verdict
    machine, opened = check_machine(settings.config, **selection)
    if opened is None:
        reason = "The config cannot run here."
        measured = [VerifyCheck("tokens", "skipped", reason), VerifyCheck("speed", "skipped", reason)]
    else:
        workload = choose_workload(settings.workload, opened.config)
        options = settings.options()
        with terminal.progress("Loading") as update:
            measured = check_running(opened, workload, settings.rounds, settings.tolerance, options, update)
    checks = [machine, *measured]
    holds = all(check.status != "fail" for check in checks)
    for check in checks:
        status = Text(f"{check.status:8}", _STYLES[check.status])
        terminal.show(Text.assemble(f"{check.name:8}", status, check.detail))
    terminal.document({"holds": holds, "checks": checks})
    return 0 if holds else 1
