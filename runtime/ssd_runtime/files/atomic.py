"""Writes files so that a reader sees the old content or the new, never a part."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ssd_kernels.system import is_full_disk
from ssd_runtime.errors import InputError


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replaces a file in one step, making missing folders. Text is UTF-8. On failure the old file stays."""
    write_together({Path(path): content})


def write_together(contents: Mapping[Path, str | bytes]) -> None:
    """Replaces the files once all are written, so that a full disk leaves every one as it was."""
    destinations = {path: Path(os.path.realpath(path.expanduser())) for path in contents}
    scratches = {path: each.parent / f".{secrets.token_hex(8)}.tmp" for path, each in destinations.items()}
    try:
        for path, content in contents.items():
            with write_errors(path):
                scratches[path].parent.mkdir(parents=True, exist_ok=True)
                with scratches[path].open("xb") as file:
                    file.write(content.encode() if isinstance(content, str) else content)
                    file.flush()
                    os.fsync(file.fileno())
        for path, scratch in scratches.items():
            with write_errors(path):
                scratch.replace(destinations[path])
    finally:
        for scratch in scratches.values():
            with suppress(OSError):
                scratch.unlink()


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    """Names `path` in a failure to write it: an OSError for a full disk, and otherwise an InputError."""
    try:
        yield
    except OSError as error:
        if is_full_disk(error):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose a folder that is writable."
        ) from error
