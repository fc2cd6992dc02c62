"""`python -m ssd_tune.selftest.worker STAGE DEVICE SHARE SHARES` prints a JSON line for each finding."""

import json
import logging
import os
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import TextIO

import torch

from ssd_tune.selftest.result import Part, StageResult, last_lines
from ssd_tune.selftest.scope import scope_for
from ssd_tune.selftest.stages import STAGES

_SHARED_THREADS = 2  # for the reference, in processes that run side by side


def findings(parts: Iterable[Part]) -> Iterator[StageResult]:
    """Runs the parts in turn. One that raises is a failure, and the next still runs."""
    for part in parts:
        try:
            yield from part()
        except Exception:
            yield StageResult("runs to its end", "fail", last_lines(traceback.format_exc().encode()))


class _Output(logging.Handler):
    """Writes findings. A warning of ours, such as why a fast path is off, is one too."""

    def __init__(self, file: TextIO) -> None:
        super().__init__(logging.WARNING)
        self._file, self._since = file, time.monotonic()

    def write(self, finding: StageResult) -> None:
        start, self._since = self._since, time.monotonic()
        self._file.write(json.dumps([*finding, self._since - start]) + "\n")
        self._file.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.write(StageResult("warning", "info", record.getMessage()))


def main(stage: str, device: str, share: str, shares: str) -> None:
    if device == "cpu":
        torch.set_num_threads(1)  # as many as the back end has
    elif not STAGES[stage].timed:
        torch.set_num_threads(min(torch.get_num_threads(), _SHARED_THREADS))
    output = _Output(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)  # whatever a library prints stays out of the findings
    for package in ("ssd_kernels", "ssd_runtime"):
        logging.getLogger(package).addHandler(output)
    parts = import_module(f"ssd_tune.selftest.stages.{stage}").parts(scope_for(device))
    for finding in findings(parts[int(share) :: int(shares)]):
        output.write(finding)


if __name__ == "__main__":
    main(*sys.argv[1:])
