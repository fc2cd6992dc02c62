"""The stop signals, full disks and system files, for the kernels and the runtime alike. Imports no torch."""

import errno
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ROOM_BYTES = 2**21  # more than a compiler's temporary files and its output


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Blocks the stop signals on this thread. A process that it starts meanwhile keeps them blocked."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def is_full_disk(error: BaseException) -> bool:
    """Tells whether the error is a lack of space: on the disk, in a quota, or under a limit on file size."""
    return isinstance(error, OSError) and error.errno in _FULL_DISK


def require_temporary_room() -> None:
    """Raises OSError if the temporary folder is full, which other programs report only in their own words."""
    folder = tempfile.gettempdir()
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_ROOM_BYTES))
    except OSError as error:
        if is_full_disk(error):
            raise OSError(error.errno, error.strerror, folder) from None


def read_system_file(path: Path) -> str:
    """Returns the text of a /proc or /sys file, or "" where this system lacks it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
