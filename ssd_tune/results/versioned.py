"""Reads a stored record, such as report.json, however an editor has saved it since."""

from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from ssd_runtime.errors import InputError
from ssd_runtime.files.strict_json import StrictDecoder
from ssd_runtime.files.text import MIB, read_text

T = TypeVar("T")
MAX_BYTES = 64 * MIB


def read_versioned(path: Path, kind: type[T], newest: int, noun: str, remedy: str) -> T:
    """Returns the file as `kind`, a dataclass with a `format` field. Messages call it `noun`."""
    document = StrictDecoder().parse(read_text(path, MAX_BYTES, remedy), path, remedy)
    found = document.get("format") if isinstance(document, dict) else None
    if isinstance(found, int | float) and found > newest:
        raise InputError(f"{path} has format {found}, but this release reads {newest}. Upgrade ssd-tune.")
    try:
        return TypeAdapter(kind).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the top level"
        raise InputError(f"{path} is no {noun} ({where}: {first['msg']}). {remedy}") from None
