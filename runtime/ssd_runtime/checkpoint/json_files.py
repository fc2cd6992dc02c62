"""The JSON documents of a checkpoint, however an editor saved them."""

import json
from pathlib import Path
from typing import Any

from ssd_runtime.errors import InputError

MAX_JSON_BYTES = 100 * 2**20
REPAIR = "Repair the file, or download or copy the model again."


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) is not value and values[key] != value:
            raise ValueError(f"it gives {key!r} two different values")
    return values


def parse_object(text: str | bytes, origin: object) -> dict[str, Any]:
    """Bytes may be UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        values = json.loads(text, object_pairs_hook=_without_conflicts)
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply. {REPAIR}") from None
    except ValueError as error:
        raise InputError(f"{origin} is not valid JSON: {error}. {REPAIR}") from None
    if not isinstance(values, dict):
        raise InputError(f"{origin} must hold a JSON object, not a {type(values).__name__}. {REPAIR}")
    return values


def read_small_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB. {REPAIR}")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file's permissions.") from None


def read_object(path: Path) -> dict[str, Any]:
    return parse_object(read_small_file(path), path)
