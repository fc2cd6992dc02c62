"""Holds what the readers of every format share."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from ssd_runtime.files.strict_json import StrictDecoder

# No prompt is a number, so any number may stand beside one: NaN, or an integer too long for `int`.
JSON_DECODER = StrictDecoder(allow_nan=True, parse_int=float)
CONVERSATION_KEYS = ("messages", "conversations", "conversation", "turns")
LOOSE_KEYS = ("text", "input", "inputs", "content", "message")  # these give way to `prompt`
PROMPT_KEYS = ("prompt", "question", "instruction", "query", "problem", *CONVERSATION_KEYS, *LOOSE_KEYS)


class FileRow(NamedTuple):
    line: int  # where it starts
    value: Any


class RowError(Exception):
    """A row cannot be used. The message has the cause and the remedy; the file's reader adds its name."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Returns a column's name in a form that ignores letter case and spacing."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def listed(names: Any) -> str:
    shown = [repr(name if len(name) <= 30 else name[:27] + "...") for name in names]
    if len(shown) > 12:
        shown[12:] = ["..."]
    return ", ".join(shown) or "none"


def lines_of(text: str) -> Iterator[str]:
    """Yields lines with their newlines. `splitlines` copies the text, and splits at form feeds and U+2028."""
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))


def text_rows(text: str) -> Iterator[FileRow]:
    for number, line in enumerate(lines_of(text), 1):
        if prompt := line.lstrip("\ufeff").strip():
            yield FileRow(number, prompt)
