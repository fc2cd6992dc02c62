"""What the readers of every format share."""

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


class Row(NamedTuple):
    line: int  # where it starts
    value: Any


class RowError(Exception):
    """The cause and the remedy. The reader of the file adds its name."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """A column's name, whatever its letter case and spacing."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def listed(names: Any) -> str:
    shown = [repr(name if len(name) <= 30 else name[:27] + "...") for name in names]
    return ", ".join(shown[:12] + ["..."] * (len(shown) > 12)) or "none"


def lines_of(text: str) -> Iterator[str]:
    """With their newlines. `splitlines` would also split at form feeds and U+2028, and copy the text."""
    return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))


def text_rows(text: str) -> Iterator[Row]:
    """One prompt on each line."""
    for number, line in enumerate(lines_of(text), 1):
        if prompt := line.lstrip("\ufeff").strip():
            yield Row(number, prompt)
