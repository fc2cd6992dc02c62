"""The self-test as a command: each result is shown and written to a file as it arrives."""

import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from ssd_runtime.errors import InputError
from ssd_tune.selftest.result import SelftestResult
from ssd_tune.selftest.runner import checked_scope, run_selftest

Show = Callable[[str], None]


def run_and_record(
    device: str, stages: Sequence[str], out: Path | None, show: Show, note: Show
) -> list[SelftestResult]:
    stages = [name for names in stages for name in names.split(",") if name]
    checked_scope(device, stages)  # bad input leaves no file
    path = _writable(out)

    def record(result: SelftestResult) -> None:
        with path.open("a") as file:
            print(json.dumps(asdict(result)), file=file)
        show(str(result))

    note(f"Testing {device}, for up to 8 minutes. Results are appended to {path}.")
    return run_selftest(device, stages=stages, on_result=record)


def _writable(path: Path | None) -> Path:
    """Returns `path`, once it is known to take lines, or without one a new file in the temporary folder."""
    try:
        if path is None:
            with tempfile.NamedTemporaryFile(prefix="ssd-selftest-", suffix=".jsonl", delete=False) as file:
                return Path(file.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
    except OSError as error:
        message = f"Cannot write the results to {error.filename}: {error.strerror}. Name a file in out=."
        raise InputError(message, "out") from None
    return path
