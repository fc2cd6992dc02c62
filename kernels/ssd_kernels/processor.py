"""What both the kernels and the runtime need from the system: its processor, signals and disks. No torch."""

import errno
import platform
import signal
import subprocess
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


def describe_processor(root: Path = Path("/")) -> tuple[str, set[str]]:
    """Returns the processor's name and its features, spelled as on Linux. `root` holds /proc."""
    return _describe_mac() if platform.system() == "Darwin" else _describe_linux(root)


def _describe_linux(root: Path) -> tuple[str, set[str]]:
    first = read_system_file(root / "proc/cpuinfo").split("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    fields = {key.strip(): " ".join(value.split()) for key, _, value in pairs}
    # Arm processors give part numbers in place of a name.
    part = (platform.machine(), fields.get("CPU implementer"), fields.get("CPU part"))
    name = fields.get("model name") or " ".join(filter(None, part))
    return name, set((fields.get("flags") or fields.get("Features", "")).split())


def _describe_mac() -> tuple[str, set[str]]:
    keys = ("brand_string", "features", "leaf7_features")
    command = ["/usr/sbin/sysctl", "-in", *(f"machdep.cpu.{key}" for key in keys)]
    try:
        text = subprocess.run(command, capture_output=True, text=True, timeout=10, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        text = ""
    name, _, flags = text.partition("\n")
    features = {"asimd"} if platform.machine() == "arm64" else set(flags.lower().split())
    return name or platform.machine(), features
