"""A frozen file's JSON: read however an editor saved it, and laid out for people to read."""

import json
import math
import stat
from collections import Counter
from pathlib import Path
from typing import Any

from ssd_runtime.errors import InputError

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 32
RESTORE = "Restore the file from a copy, or run `ssd-tune search` again."
_LINE = 110


def read_document(path: Path) -> Any:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    data = _read_bytes(path)
    too_deep = InputError(f"{path} is nested more than {MAX_DEPTH} levels deep. {RESTORE}", "config")
    try:
        document = parse_strictly(data)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{path}, {place}: not valid JSON ({error.msg}). {RESTORE}", "config") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. {RESTORE}", "config") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}. {RESTORE}", "config") from None
    except RecursionError:
        raise too_deep from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        level = [child for value in level for child in _children(value)]
    if level:
        raise too_deep
    return document


def parse_strictly(data: str | bytes) -> Any:
    """As `json.loads`, but a repeated key or a number that is not finite is a ValueError."""
    return json.loads(data, object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)


def layout(value: Any, indent: str = "", taken: int = 0) -> str:
    """Indented JSON that keeps on one line whatever fits there."""
    flat = json.dumps(value, allow_nan=False)
    if not _children(value) or len(indent) + taken + len(flat) < _LINE:
        return flat
    inner = indent + "  "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + layout(item, inner) for item in value) + f"\n{indent}]"
    lines = (f"{inner}{json.dumps(key)}: {layout(item, inner, len(key) + 4)}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def _read_bytes(path: Path) -> bytes:
    try:
        if stat.S_ISDIR(path.stat().st_mode):
            raise InputError(f"{path} is a folder. Name a file in it, such as tuned.json.", "config")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Give the tuned.json that `ssd-tune search` wrote.",
            "config",
        ) from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Give a tuned.json.", "config")
    if not data.strip():
        raise InputError(f"{path} is empty. {RESTORE}", "config")
    return data


def _children(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        ((name, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {name!r} appears twice in one object")
    return values


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
