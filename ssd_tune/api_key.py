"""Reads an API key. It is never a command-line argument, where `ps` and shell histories would show it."""

import os
from pathlib import Path

from ssd_runtime.errors import InputError
from ssd_runtime.files.text import decode_text

_MAX_BYTES = 4096


def read_api_key(file: str | Path | None, variable: str) -> str | None:
    """Returns the key in `file` if one is named, else the one in the environment. An empty key is refused."""
    if file is None:
        if variable not in os.environ:
            return None
        key, source = os.environ[variable], f"The environment variable {variable}"
    else:
        try:
            with Path(file).expanduser().open("rb") as opened:
                data = opened.read(_MAX_BYTES + 1)
        except OSError as error:
            message = f"Cannot read the API key file {file}: {error.strerror}."
            raise InputError(message, "api_key_file") from None
        source = f"The API key file {file}"
        key = decode_text(data, source) if len(data) <= _MAX_BYTES else ""
    key = key.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError(f"{source} must hold the key alone: one short line of ASCII text.", "api_key_file")
    return key
