"""`ssd-tune bringup`: check this machine, and write DIR/bringup.json and DIR/bringup.html."""

import json
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from ssd_kernels.system import is_full_disk
from ssd_runtime.errors import InputError
from ssd_runtime.files.atomic import write_together
from ssd_runtime.validation import check_number
from ssd_tune.cli.terminal import Terminal
from ssd_tune.settings import Group, ModelSettings


@dataclass(frozen=True)
class Expect:
    gpus: int | None = None
    """Fail if fewer GPUs than this are usable."""

    def __post_init__(self) -> None:
        if self.gpus is not None:
            check_number("expect.gpus", self.gpus, 0, whole=True)


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: Annotated[ModelSettings | None, Group()] = None
    """The model that you mean to run. It leads the predictions; no weights are downloaded."""
    baseline: Path | None = None
    """The bringup.json of a known good machine, to compare with."""
    expect: Expect = Expect()
    """What this machine should have."""
    level: Literal["quick", "full"] = "quick"
    """full also runs the whole self-test on each GPU, which takes minutes."""
    out: Path = Path("bringup")
    """The folder for bringup.json and bringup.html."""


def run(settings: Settings, terminal: Terminal) -> int:
    from ssd_tune.bringup.inspection import BringupRequest, bring_up
    from ssd_tune.bringup.record import FILE_NAME, read_record, record_json

    baseline = read_record(settings.baseline) if settings.baseline else None
    _check_out(settings, settings.out / FILE_NAME)
    words = shlex.split(terminal.command)
    model_arguments = shlex.join(word for word in words if word.startswith(("model=", "model.")))
    request = BringupRequest(
        terminal.command, settings.level, settings.expect.gpus, baseline, settings.model, model_arguments
    )
    with terminal.progress("Taking the inventory") as update:
        record = bring_up(request, update)

    from ssd_tune.report import bringup as report

    document, page = record_json(record), settings.out / report.FILE_NAME
    write_together({settings.out / FILE_NAME: document, page: report.bringup_page(record)})
    terminal.show(*report.bringup_summary(record), f"Report: {page} and {settings.out / FILE_NAME}")
    terminal.document(json.loads(document))
    return 1 if record.status == "fail" else 0


def _check_out(settings: Settings, record: Path) -> None:
    """Refuses an output folder that cannot be written or holds the baseline, before anything is measured."""
    if settings.baseline and settings.baseline.resolve() in (record.resolve(), settings.out.resolve()):
        raise InputError(f"This run would overwrite its baseline, {record}. Choose another out=DIR.", "out")
    try:
        settings.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=settings.out).close()
    except OSError as error:
        if is_full_disk(error):
            raise
        message = f"Cannot write to the folder {settings.out}: {error.strerror}. Choose another out=DIR."
        raise InputError(message, "out") from None
