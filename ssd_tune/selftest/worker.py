"""One stage's process: `python -m ssd_tune.selftest.worker STAGE DEVICE` prints a JSON line per finding."""

import json
import os
import sys
import time
from importlib import import_module

from ssd_tune.selftest.scope import scope_for


def main(stage: str, device: str) -> None:
    with os.fdopen(os.dup(1), "w") as findings:
        os.dup2(2, 1)  # whatever a library prints stays out of the findings
        start = time.monotonic()
        for finding in import_module(f"ssd_tune.selftest.stages.{stage}").run(scope_for(device)):
            print(json.dumps([*finding, time.monotonic() - start]), file=findings, flush=True)
            start = time.monotonic()


if __name__ == "__main__":
    main(*sys.argv[1:])
