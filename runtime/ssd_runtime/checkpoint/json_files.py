"""Reads the JSON and other text files of a checkpoint, however an editor saved them."""

from pathlib import Path
from typing import Any

from ssd_runtime.errors import InputError
from ssd_runtime.files.strict_json import StrictDecoder
from ssd_runtime.files.text import MIB, decode_text, read_bytes

MAX_JSON_BYTES = 100 * MIB
REPAIR = "Repair the file, or download or copy the model again."
_DECODER = StrictDecoder(allow_nan=True, allow_equal_repeats=True)


def parse_object(content: str | bytes, origin: object) -> dict[str, Any]:
    text = decode_text(content, origin) if isinstance(content, bytes) else content
    values = _DECODER.parse(text, origin, REPAIR)
    if not isinstance(values, dict):
        raise InputError(f"{origin} must hold a JSON object, not a {type(values).__name__}. {REPAIR}")
    return values


def read_exact_text(path: Path) -> str:
    """Returns a file's text with nothing tidied, since every character of a chat template counts."""
    return decode_text(read_bytes(path, MAX_JSON_BYTES, REPAIR), path)


def read_object(path: Path) -> dict[str, Any]:
    return parse_object(read_exact_text(path), path)
