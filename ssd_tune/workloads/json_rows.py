"""Reads the rows of JSON and JSONL, each with its line. Either may be saved under the other's name."""

import json
import re
from collections.abc import Iterator

from ssd_runtime.files.strict_json import RepeatedKeyError, TooDeepError
from ssd_tune.workloads.conversations import is_message
from ssd_tune.workloads.rows import JSON_DECODER, PROMPT_KEYS, FileRow, RowError, listed, plain_name

_LIST_KEYS = ("prompts", "questions", "data", "rows", "records", "items", "examples", "instances")
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their BOMs


def json_rows(text: str, field: str | None) -> Iterator[FileRow]:
    """Yields the rows of a file that is a run of rows, an array of them, or one object with such an array."""
    cursor = _Cursor(text)
    cursor.peek()
    beginning = cursor.place
    while start := cursor.peek():
        if start == "[" and not cursor.starts_conversation():
            yield from cursor.items()
            continue
        is_first, row = cursor.place == beginning, cursor.row()
        if is_first and not cursor.peek() and (key := _key_of_rows(row, field)) is not None:
            cursor.place = beginning
            cursor.enter(key)
            yield from cursor.items()
            return
        yield row


def _key_of_rows(row: FileRow, field: str | None) -> str | None:
    if not isinstance(row.value, dict):
        return None
    lists = [
        key
        for key, value in row.value.items()
        if isinstance(value, list) and value and not is_message(value[0]) and plain_name(key) != "turns"
    ]
    named = [key for key in lists if field and plain_name(key) == plain_name(field)]
    keys = named or [key for key in lists if plain_name(key) in (*_LIST_KEYS, *PROMPT_KEYS)] or lists
    if len(keys) > 1:
        raise RowError(f"any of the lists {listed(keys)} could hold the prompts. Add workload.field=NAME", 1)
    return keys[0] if keys else None


class _Cursor:
    """Steps through a file's outer arrays and objects to count lines, and leaves each row to the decoder."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.place = (0, 1)  # position, line

    def _move_to(self, position: int) -> None:
        self.place = position, self.place[1] + self._text.count("\n", self.place[0], position)

    def peek(self) -> str:
        """Returns the next character that is not space, or nothing at the end."""
        if space := _SPACE.match(self._text, self.place[0]):
            self._move_to(space.end())
        return self._text[self.place[0] : self.place[0] + 1]

    def _skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self._move_to(self.place[0] + 1)
        return found

    def row(self) -> FileRow:
        self.peek()
        position, line = self.place
        try:
            value, end = JSON_DECODER.raw_decode(self._text, position)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise RowError(f"this is not valid JSON ({cause}). Correct or remove it", line) from None
        except TooDeepError:
            limit = JSON_DECODER.max_depth
            raise RowError(f"nested deeper than the limit of {limit} levels. Flatten it", line) from None
        except RepeatedKeyError as error:
            raise RowError(f"the key {error.key!r} is given twice. Keep one", line) from None
        self._move_to(end)
        return FileRow(line, value)

    def starts_conversation(self) -> bool:
        """Tells whether the array here is one row, a list of messages, and not a list of rows."""
        start = self.place
        first = next(self.items(), None)
        self.place = start
        return first is not None and is_message(first.value)

    def items(self) -> Iterator[FileRow]:
        self._skip("[")
        while not self._skip("]"):
            yield self.row()
            if not self._skip(",") and self.peek() != "]":
                cause = "a comma is missing before this row" if self.peek() else "the file ends before its ]"
                raise RowError(f"this is not valid JSON ({cause}). Correct it", self.place[1])

    def enter(self, key: str) -> None:
        """Moves to the value of `key` in the object here, which is known to be valid and to have it."""
        self._skip("{")
        while True:
            name = self.row().value
            self._skip(":")
            if name == key:
                return
            self.row()
            self._skip(",")
