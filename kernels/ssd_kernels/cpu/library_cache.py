"""The folder of compiled libraries. A file is named KEY-COMPILER-DIGEST.so, with its content's digest."""

import ctypes
import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path


def short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def load_cached(folder: Path, key: str, compiler: str | None) -> ctypes.CDLL | None:
    """Loads a library with this key, by `compiler` or else by any. A damaged one would crash the loader."""
    with suppress(OSError):
        for path in sorted(folder.absolute().glob(f"{key}-{compiler or '*'}-*.so")):
            with suppress(OSError, UnicodeDecodeError):  # dlopen's error quotes the path
                if path.stem.endswith(short_digest(path.read_bytes())):
                    return ctypes.CDLL(str(path))
                path.unlink()
    return None


def store(built: Path, folder: Path, key: str, compiler: str) -> None:
    """Copies the library into the folder atomically: another process sees no file or all of it."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        copy = Path(shutil.copy(built, scratch))
        with copy.open("rb") as file:
            os.fsync(file.fileno())
        copy.replace(folder / f"{key}-{compiler}-{short_digest(built.read_bytes())}.so")
