"""Writes files so that a reader sees the old content or the new, never a part."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from ssd_runtime.errors import InputError


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replaces a file in one step, making missing folders. Text is UTF-8. On failure the old file stays."""
    destination = Path(os.path.realpath(Path(path).expanduser()))
    scratch = destination.parent / f".{secrets.token_hex(8)}.tmp"
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with scratch.open("xb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(destination)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose a folder that is writable and has room."
        ) from error
    finally:
        with suppress(OSError):
            scratch.unlink()
