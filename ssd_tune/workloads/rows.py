"""A file's rows and their errors, and how keys are matched with the names of known layouts."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

from ssd_runtime.files.strict_json import StrictDecoder

MAX_ROW_CHARACTERS = 32_000_000
# No prompt is a number, so any number may stand beside one: NaN, or an integer too long for `int`.
JSON_DECODER = StrictDecoder(allow_nan=True, parse_int=lambda text: (int if len(text) < 640 else float)(text))
Message = dict[str, Any]
"""As OpenAI's chat API has it, with its content as one string."""
Text = Callable[[], Iterator[str]]
"""Yields a file's text in chunks, from its start at each call."""


class FileRow(NamedTuple):
    line: int  # where it starts
    value: Any
    shared: Mapping[str, Any] = MappingProxyType({})  # what stands beside the list that holds the row
    list_key: str = ""  # of that list


class RowError(Exception):
    """A row cannot be used. The message has the cause and the remedy; the file's reader adds its name."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line


class AmbiguousError(RowError):
    """Several fields could be the prompt. Leaving such rows out would keep only the incomplete ones."""

    def __init__(self, paths: Iterable[str], line: int = 0) -> None:
        super().__init__(f"any of {listed(paths)} could be the prompt. Add workload.field=PATH", line)


def check_row_length(characters: int, line: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise RowError(f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten it", line)


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Returns a key or a column's name in snake case, so that letter case and spacing do not matter."""
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name)
    return re.sub(r"[\W_]+", "_", words.casefold()).strip("_")


def same_name(first: str, second: str) -> bool:
    return plain_name(first).replace("_", "") == plain_name(second).replace("_", "")


def keys_named(holder: Mapping[str, Any], names: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the object's keys that have one of these plain names, in the order of the names."""
    return _keys_named(tuple(holder), names)


@lru_cache(maxsize=256)  # a file's rows mostly have the same keys
def _keys_named(keys: Collection[str], names: tuple[str, ...]) -> tuple[str, ...]:
    known = (key for key in keys if plain_name(key) in names)
    return tuple(sorted(known, key=lambda key: names.index(plain_name(key))))


def value_named(holder: Any, names: tuple[str, ...]) -> Any:
    """Returns the first value that is not empty under one of these plain names, if `holder` is an object."""
    keys = keys_named(holder, names) if isinstance(holder, Mapping) else ()
    return next((holder[key] for key in keys if not is_empty(holder[key])), None)


def is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def listed(names: Iterable[str]) -> str:
    shown = [repr(name if len(name) <= 60 else name[:57] + "...") for name in names]
    if len(shown) > 12:
        shown[12:] = ["..."]
    return ", ".join(shown) or "none"


def lines_of(chunks: Iterable[str]) -> Iterator[str]:
    """Yields lines with their newlines. `splitlines` would also split at form feeds and U+2028."""
    pieces: list[str] = []
    number, length = 1, 0
    for chunk in chunks:
        *ends, rest = chunk.split("\n")
        for end in ends:
            yield "".join((*pieces, end, "\n"))
            pieces, number, length = [], number + 1, 0
        pieces.append(rest)
        length += len(rest)
        check_row_length(length, number)
    if length:
        yield "".join(pieces)


class TextRows:
    """The lines of a file that are not blank, a prompt on each."""

    def __init__(self, text: Text) -> None:
        self._text = text

    def __iter__(self) -> Iterator[FileRow]:
        for number, line in enumerate(lines_of(self._text()), 1):
            if prompt := line.lstrip("\ufeff").strip():
                yield FileRow(number, prompt)
