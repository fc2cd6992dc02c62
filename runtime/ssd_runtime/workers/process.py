"""A worker: a child process with a link to its parent, over which it also reports its errors."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from ssd_kernels.system import is_full_disk
from ssd_runtime.errors import EngineError, InputError, OutOfMemory
from ssd_runtime.workers.child import kill_child, start_child
from ssd_runtime.workers.link import Link, LinkError, Message

FAILED = 255
"""The kind of a worker's last message when it raises."""
FULL_DISK = 254
"""The kind of that message when the disk is to blame: it holds the arguments of an OSError."""
_KNOWN_ERRORS = {error.__name__: error for error in (InputError, OutOfMemory, EngineError)}


class WorkerKilled(LinkError):
    """The worker got SIGKILL, which is how the kernel ends a process when memory runs out."""


class WorkerProcess:
    """A child process that runs `module`, which calls `worker_main`. It is held on `cores`, if given.

    It inherits `descriptors` under the same numbers.
    """

    def __init__(
        self,
        module: str,
        role: str,
        cores: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        self.role = role
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = start_child(
                module,
                str(theirs.fileno()),
                pass_fds=[theirs.fileno(), *descriptors],
                stdout=2,  # the parent's stdout may be a JSON document
                environment=environment,
            )
        self.pid = self._process.pid
        self.link = Link(ours)
        if cores:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(self.pid, cores)

    def death(self, wait: float = 0) -> str | None:
        """Returns how the worker ended, or None if it still lives after `wait` seconds."""
        try:
            status = self._process.wait(wait)
        except subprocess.TimeoutExpired:
            return None
        if status == -signal.SIGKILL:
            return "was killed (SIGKILL, which may mean that memory ran out)"
        return f"died of signal {-status}" if status < 0 else f"exited with status {status}"

    def send(self, kind: int, *parts: bytes, timeout: float | None = None) -> None:
        try:
            self.link.send(kind, *parts, timeout=timeout)
        except LinkError as error:
            raise self._explain(error) from None

    def receive(self, timeout: float | None = None) -> Message:
        """Returns the next message. Raises what the worker raised, or a LinkError that says how it ended."""
        try:
            message = self.link.receive(timeout)
        except LinkError as error:
            raise self._explain(error) from None
        if message.kind == FULL_DISK:
            raise OSError(*message.json())
        if message.kind == FAILED:
            name, text = message.json()
            if name in _KNOWN_ERRORS:
                raise _KNOWN_ERRORS[name](text)
            raise EngineError(f"The {self.role} failed with {name}: {text}")
        return message

    def kill(self) -> None:
        """Ends the worker with SIGKILL, since it holds nothing that needs saving."""
        kill_child(self._process)
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver
            self._process.wait(10)
        self.link.close()

    def _explain(self, error: LinkError) -> LinkError:
        if (death := self.death(wait=0.1)) is None:
            return type(error)(f"The {self.role} (pid {self.pid}) {error}.")
        kind = WorkerKilled if self._process.returncode == -signal.SIGKILL else LinkError
        return kind(f"The {self.role} (pid {self.pid}) {death}.")


def kill_with_descendants(pid: int) -> None:
    """Kills a process and all that it started, and waits up to 10 s, so that their memory is free."""
    import psutil  # workers start without it

    deadline, members = time.monotonic() + 10, []
    with contextlib.suppress(psutil.Error):
        members = [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]
    for member in members:
        with contextlib.suppress(psutil.Error):
            member.kill()
    for member in members:
        with contextlib.suppress(psutil.Error):
            while member.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


def worker_main(serve: Callable[[Link], None]) -> NoReturn:
    """Runs `serve` until it returns, raises or loses its link, and then exits."""
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    link, status = Link(socket.socket(fileno=descriptor)), 0
    with contextlib.suppress(LinkError):
        try:
            serve(link)
        except LinkError:
            raise
        except Exception as error:
            status = 1
            _report(link, error)
    with contextlib.suppress(OSError):  # it may be a file on a full disk
        sys.stderr.flush()
    os._exit(status)


def full_disk_arguments(error: Exception) -> list[object] | None:
    """Returns the content of a FULL_DISK message, or None for any other error."""
    if isinstance(error, OSError) and is_full_disk(error):
        return [error.errno, error.strerror, error.filename and str(error.filename)]
    return None


def _report(link: Link, error: Exception) -> None:
    if arguments := full_disk_arguments(error):
        link.send_json(FULL_DISK, arguments, timeout=5)
        return
    if type(error).__name__ not in _KNOWN_ERRORS:
        traceback.print_exc()
    known = next((name for name, kind in _KNOWN_ERRORS.items() if isinstance(error, kind)), None)
    link.send_json(FAILED, [known or type(error).__name__, str(error)], timeout=5)
