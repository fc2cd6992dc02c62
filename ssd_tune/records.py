"""Reads the JSON twin of a report, however an editor has saved it since."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from ssd_runtime.errors import InputError
from ssd_tune.text_files import MIB, read_text

T = TypeVar("T")
MAX_BYTES = 64 * MIB


def read_versioned(path: Path, kind: type[T], newest: int, noun: str, remedy: str) -> T:
    """`kind` is a dataclass with a `format` field, and `noun` is what messages call it."""
    text = read_text(path, MAX_BYTES)
    try:
        document = json.loads(text, object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}). {remedy}") from None
    except RecursionError:
        raise InputError(f"{path} is no {noun}: it is nested too deeply. {remedy}") from None
    except ValueError as error:
        raise InputError(f"{path} is no {noun}: {error}. {remedy}") from None
    found = document.get("format") if isinstance(document, dict) else None
    if isinstance(found, int | float) and found > newest:
        raise InputError(f"{path} has format {found}, but this release reads {newest}. Upgrade ssd-tune.")
    try:
        return TypeAdapter(kind).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the top level"
        raise InputError(f"{path} is no {noun} ({where}: {first['msg']}). {remedy}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r} appears twice in one object")
    return dict(pairs)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
