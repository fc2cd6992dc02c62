"""Compiles the C sources on first use, and keeps the libraries in a cache folder."""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from ssd_kernels.errors import BackendUnavailable

_SOURCES = Path(__file__).parent / "c"
# Fusing a multiply with an add changes bits, so only the source may ask for it.
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")
_LINK_FLAGS = ("-fPIC", "-shared", "-fvisibility=hidden", "-pthread", "-pipe")
_REMEDY = "Install gcc or clang (`apt install gcc`, `dnf install gcc`, or `xcode-select --install` on macOS)."


def load_library(files: Sequence[str], flags: Sequence[str], cache_dir: Path | None) -> ctypes.CDLL:
    """Loads the library of these source files, compiling it if need be. Raises BackendUnavailable."""
    compiler = _find_compiler()
    command = [str(compiler), *_FLAGS, *_LINK_FLAGS, *flags]
    binary = compiler.stat()
    identity = (command, files, binary.st_size, binary.st_mtime_ns, platform.machine(), platform.libc_ver())
    name = hashlib.sha256(repr(identity).encode() + _source_digest()).hexdigest()[:24] + ".so"
    cached = (cache_dir or user_cache_path("ssd-tune")) / "kernels" / name
    with suppress(OSError, UnicodeDecodeError):  # not there yet, or damaged; dlopen's error quotes the path
        return ctypes.CDLL(str(cached.absolute()))
    try:
        with tempfile.TemporaryDirectory(prefix="ssd-kernels-") as folder:
            built = Path(folder) / name
            _compile(command, files, built)
            with suppress(OSError):  # with a read-only or full cache, the next start compiles again
                _store(built, cached)
                return ctypes.CDLL(str(cached.absolute()))
            return ctypes.CDLL(str(built))
    except OSError as error:
        raise BackendUnavailable(
            f"The cpu kernels could not be built and loaded: {error}. Make the temporary folder (TMPDIR) "
            f"writable, and let programs run from it or from {cached.parent}."
        ) from error


def _find_compiler() -> Path:
    for name in ("cc", "gcc", "clang"):
        if found := shutil.which(name):
            return Path(found)
    raise BackendUnavailable(f"The cpu kernels need a C compiler, and there is none on PATH. {_REMEDY}")


@cache
def _source_digest() -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]")))).digest()


def _compile(command: Sequence[str], files: Sequence[str], library: Path) -> None:
    """Compiles the files as one unit, since reading the intrinsics' header takes as long as a file."""
    unit = "".join(f'#include "{file}"\n' for file in files)
    arguments = [*command, "-I", str(_SOURCES), "-x", "c", "-", "-o", str(library), "-lm"]
    result = subprocess.run(arguments, input=unit, capture_output=True, text=True, errors="replace")
    if result.returncode:
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise BackendUnavailable(
            f"{command[0]} could not compile the cpu kernels: {cause}. They need gcc 10, clang 12 or newer, "
            f"the C library's headers and some free disk space. {_REMEDY}"
        )


def _store(built: Path, cached: Path) -> None:
    """Copies the library into the cache atomically: another process sees no file or all of it."""
    cached.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cached.parent) as folder:
        copy = Path(shutil.copy(built, folder))
        with copy.open("rb") as file:
            os.fsync(file.fileno())
        copy.replace(cached)
