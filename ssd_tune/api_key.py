"""Reads an API key. It is never a command-line argument, where `ps` and shell histories would show it."""

import os
from pathlib import Path

from ssd_runtime.errors import InputError

_MAX_BYTES = 4096


def read_api_key(file: str | Path | None, variable: str) -> str | None:
    """From `file` if one is named, else from the environment. An empty key is a mistake, not "no key"."""
    if file is None:
        if variable not in os.environ:
            return None
        key, source = os.environ[variable], f"The environment variable {variable}"
    else:
        try:
            with Path(file).expanduser().open("rb") as opened:
                data = opened.read(_MAX_BYTES + 1)
        except OSError as error:
            raise InputError(
                f"Cannot read the API key file {file}: {error.strerror}.", "api_key_file"
            ) from None
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        key = data.decode(encoding, errors="replace") if len(data) <= _MAX_BYTES else ""
        source = f"The API key file {file}"
    key = key.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError(f"{source} must hold the key alone: one short line of ASCII text.", "api_key_file")
    return key
