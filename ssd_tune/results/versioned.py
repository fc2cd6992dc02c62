"""Reads the JSON twin of a report, however an editor has saved it since."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from ssd_runtime.errors import InputError
from ssd_runtime.files.text import MIB, read_text
from ssd_runtime.frozen.document import parse_strictly

T = TypeVar("T")
MAX_BYTES = 64 * MIB


def read_versioned(path: Path, kind: type[T], newest: int, noun: str, remedy: str) -> T:
    """`kind` is a dataclass with a `format` field, and `noun` is what messages call it."""
    text = read_text(path, MAX_BYTES)
    try:
        document = parse_strictly(text)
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
