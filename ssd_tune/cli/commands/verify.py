"""`ssd-tune verify`: does a tuned config still hold on this machine?"""

from dataclasses import dataclass
from typing import Annotated

from rich.text import Text

from ssd_runtime.validation import check_number
from ssd_tune.cli.config_settings import ConfigSettings
from ssd_tune.cli.terminal import Terminal
from ssd_tune.settings import Duration, Group
from ssd_tune.workloads import WorkloadSettings

_STYLES = {
    "pass": "green",
    "warn": "bold yellow",
    "cannot tell": "bold yellow",
    "fail": "bold red",
    "skipped": "yellow",
}
_TWO_MINUTES = Duration(120)
_NAME_WIDTH, _STATUS_WIDTH = 8, 12


@dataclass(frozen=True, kw_only=True)
class Settings(ConfigSettings):
    workload: Annotated[WorkloadSettings | None, Group()] = None
    """The prompts; by default the built-in ones that were tuned on. Their length, temperature and
    concurrency are the file's, and so is their rate unless one is given."""
    tolerance: float = 0.15
    """The share of the recorded speed that may be lost."""
    rounds: int | None = None
    """Timed runs at each concurrency, 6 by default. More follow while they cannot tell."""
    budget: Duration = _TWO_MINUTES
    """The time for those further runs."""

    def __post_init__(self) -> None:
        check_number("tolerance", self.tolerance, 0, 0.99)
        if self.rounds is not None:
            check_number("rounds", self.rounds, 1, 1000, whole=True)


def run(settings: Settings, terminal: Terminal) -> int:
    from ssd_runtime.frozen import read_frozen
    from ssd_runtime.frozen.waivers import parse_waivers
    from ssd_tune.compare.claims import worst_status
    from ssd_tune.compare.rounds import DEFAULT_ROUNDS, choose_workload
    from ssd_tune.compare.verify import Effort, VerifyCheck, check_machine, check_running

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
        effort = Effort(settings.rounds or DEFAULT_ROUNDS, settings.budget)
        chosen = settings.workload is not None
        with terminal.progress("Loading") as update:
            measured = check_running(
                opened, workload, effort, settings.tolerance, settings.options(), update, chosen=chosen
            )
    checks = [machine, *measured]
    holds = {"fail": False, "cannot tell": None}.get(worst_status(check.status for check in checks), True)
    for check in checks:
        status = Text(check.status.ljust(_STATUS_WIDTH), _STYLES[check.status])
        detail = check.detail.replace("\n", "\n" + " " * (_NAME_WIDTH + _STATUS_WIDTH))
        terminal.show(Text.assemble(check.name.ljust(_NAME_WIDTH), status, detail))
    terminal.document({"holds": holds, "checks": checks})
    return 0 if holds else 1
