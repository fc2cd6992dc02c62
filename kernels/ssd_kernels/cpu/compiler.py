"""Compiles the C sources on first use, and keeps the libraries in a cache folder."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ssd_kernels.cpu.library_cache import load_cached, short_digest, store
from ssd_kernels.errors import BackendUnavailable
from ssd_kernels.system import is_full_disk, require_temporary_room, stop_signals_blocked

logger = logging.getLogger(__name__)
_SOURCES = Path(__file__).parent / "c"
# Fusing a multiply with an add changes bits, so only the source may ask for it.
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")
_LINK_FLAGS = ("-fPIC", "-shared", "-fvisibility=hidden", "-pthread", "-pipe")
# A new gcc may use an old assembler. These lines make the core library fail then, so the next set is tried.
_ASSEMBLER_CHECK = (
    '#ifdef __AVX512BF16__\n__asm__("vdpbf16ps %zmm0, %zmm0, %zmm0");\n#endif\n'
    '#ifdef __AVXVNNI__\n__asm__("{vex} vpdpbusd %ymm0, %ymm0, %ymm0");\n#endif\n'
)
_REMEDY = (
    "Install gcc or clang (`apt install gcc`, `dnf install gcc`, or `xcode-select --install` on macOS), "
    "or name one in CC."
)


def load_library(files: Sequence[str], flags: Sequence[str], cache_dir: Path | None) -> ctypes.CDLL:
    """Loads the library of these source files, compiling it if need be.

    Raises BackendUnavailable, or OSError if the temporary folder is full.
    """
    folder = (cache_dir or _user_cache()) / "kernels"
    identity = (_FLAGS, _LINK_FLAGS, tuple(flags), tuple(files), platform.machine(), platform.libc_ver())
    key, compilers = short_digest(repr(identity).encode() + _source_digest()), _find_compilers()
    named = os.environ.get("CC", "").strip()
    tag = short_digest(os.fsencode(named))
    if library := load_cached(folder, key, tag if named and compilers else None):
        return library
    if not compilers:
        missing = f"CC={named!r} names no program" if named else "there is none on PATH"
        raise BackendUnavailable(f"The cpu kernels need a C compiler, and {missing}. {_REMEDY}")
    try:
        with tempfile.TemporaryDirectory(prefix="ssd-kernels-") as scratch:
            built = Path(scratch) / "kernels.so"
            compile_library(compilers, files, flags, built)
            try:
                store(built, folder, key, tag)
            except OSError as error:
                message = (
                    "Cannot keep the cpu kernels in %s (%s), so each start compiles them. Set cache_dir=."
                )
                logger.warning(message, folder, error.strerror)
            return load_cached(folder, key, tag) or ctypes.CDLL(str(built))
    except OSError as error:
        if is_full_disk(error):
            raise
        raise BackendUnavailable(
            f"The cpu kernels could not be built and loaded: {error}. Make the temporary folder (TMPDIR) "
            f"writable, and let programs run from it or from {folder}."
        ) from error


def _user_cache() -> Path:
    default = "~/Library/Caches" if platform.system() == "Darwin" else "~/.cache"
    base = os.environ.get("XDG_CACHE_HOME", "").strip() or default
    return Path(os.path.expanduser(base), "ssd-tune")  # noqa: PTH111  (Path's raises for a user with no home)


def _find_compilers() -> list[list[str]]:
    """Returns the commands to try: the one in CC, or else each different compiler on PATH."""
    try:
        named = shlex.split(os.environ.get("CC", ""))
    except ValueError:  # an unclosed quote
        return []
    commands: dict[str, list[str]] = {}
    for name, *arguments in [named] if named else (["cc"], ["gcc"], ["clang"]):
        if found := shutil.which(name):
            commands.setdefault(os.path.realpath(found), [found, *arguments])
    return list(commands.values())


@cache
def _source_digest() -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]")))).digest()


def compile_library(
    compilers: Sequence[list[str]], files: Sequence[str], flags: Sequence[str], library: Path
) -> None:
    """Compiles with the first compiler that can, as one unit: the intrinsics' header is slow to read."""
    unit = _ASSEMBLER_CHECK + "".join(f'#include "{file}"\n' for file in files)
    options = [*_FLAGS, *_LINK_FLAGS, *flags, "-I", str(_SOURCES)]
    arguments = [*options, "-x", "c", "-", "-o", str(library), "-lm"]
    environment = {**os.environ, "TMPDIR": str(library.parent)}
    for compiler in compilers:
        with stop_signals_blocked():  # a signal for the whole job must not pass for a compiler's failure
            result = subprocess.run(
                [*compiler, *arguments], input=unit.encode(), capture_output=True, env=environment
            )
        if result.returncode == 0:
            return
    require_temporary_room()
    printed = result.stderr.decode(errors="replace").strip()
    lines = printed.splitlines() or [f"exit status {result.returncode}"]
    cause = next((line for line in lines if "error" in line.lower()), lines[-1])
    raise BackendUnavailable(
        f"{shlex.join(compiler)} could not compile the cpu kernels: {cause}. They need the C library's "
        f"headers, and for full speed gcc 10, clang 12 or newer. {_REMEDY}"
    )
