"""Reads a frozen file's JSON however an editor saved it, and lays it out for people to read."""

import json
from pathlib import Path
from typing import Any

from ssd_runtime.errors import InputError
from ssd_runtime.files.strict_json import StrictDecoder
from ssd_runtime.files.text import MIB, read_text

MAX_BYTES = 8 * MIB
RESTORE = "Restore the file from a copy, or run `ssd-tune search` again."
GIVE_TUNED_JSON = "Give the tuned.json that `ssd-tune search` wrote."
_DECODER = StrictDecoder(max_depth=32)
_LINE_WIDTH = 110


def read_document(path: Path) -> Any:
    try:
        text = read_text(path, MAX_BYTES, GIVE_TUNED_JSON)
        if not text.strip():
            raise InputError(f"{path} is empty. {RESTORE}")
        return _DECODER.parse(text, path, RESTORE)
    except InputError as error:
        raise InputError(str(error), "config") from None


def layout(value: Any, indent: str = "", key_width: int = 0) -> str:
    """Returns indented JSON that keeps on one line whatever fits there."""
    flat = json.dumps(value, allow_nan=False)
    can_break = isinstance(value, dict | list) and len(value) > 0
    if not can_break or len(indent) + key_width + len(flat) < _LINE_WIDTH:
        return flat
    inner = indent + "  "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + layout(item, inner) for item in value) + f"\n{indent}]"
    lines = (f"{inner}{json.dumps(key)}: {layout(item, inner, len(key) + 4)}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
