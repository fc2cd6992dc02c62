"""Starts a module as a child process that only its parent stops, and that never outlives it.

systemd and Slurm signal every process of a job, in any order. The parent needs its children while it drains
or saves, and must not take their deaths for faults. So they ignore those signals, from their first moment.
"""

import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ssd_kernels.system import STOP_SIGNALS, stop_signals_blocked


def start_child(
    module: str, *arguments: str, environment: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Runs `module` as a main program with our import path, in its own process group. Options are Popen's."""
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), module, *arguments]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), **(environment or {})}
    with stop_signals_blocked():
        # The kernel continues a stopped process whose group is orphaned, which could not notice by itself.
        return subprocess.Popen(command, process_group=0, env=env, **{"stdin": subprocess.DEVNULL, **options})


def kill_child(process: subprocess.Popen[bytes]) -> None:
    """Sends SIGKILL to the child and to the programs that it runs, such as a compiler."""
    if process.returncode is None:  # once it is reaped, its number may be another's
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies
            os.killpg(process.pid, signal.SIGKILL)


def _follow_parent(parent: int) -> None:
    # PR_SET_PDEATHSIG would follow the starting thread, and end-of-file misses a parent that forked.
    while os.getppid() == parent:
        time.sleep(0.25)
    os.killpg(os.getpid(), signal.SIGKILL)


def _run_module() -> None:
    _, parent, module, *arguments = sys.argv
    for number in (*STOP_SIGNALS, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_follow_parent, args=(int(parent),), daemon=True).start()
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run_module()
