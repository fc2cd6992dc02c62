"""Steps through JSON text of any size, a row at a time, and counts its lines."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ssd_runtime.files.strict_json import RepeatedKeyError, TooDeepError
from ssd_tune.workloads.messages import is_message
from ssd_tune.workloads.rows import JSON_DECODER, FileRow, RowError, check_row_length

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their BOMs
_MORE = "\0"  # ends a window that is not the file's last. No file holds it, and it stops the decoder
_LONGEST_TOKEN = 16  # the decoder stops this close to the end of a window that cuts a value


class JsonCursor:
    """Steps through a file's outer arrays and objects, and leaves each row to the decoder.

    It holds a window of the text, which grows only while one row does not fit.
    """

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self._window, self._position = _MORE, 0
        self.line = 1
        self._passed_columns = 0  # of the window's first line

    def _extend(self) -> None:
        """Drops the text before the cursor, and at least doubles what follows it."""
        newline = self._window.rfind("\n", 0, self._position)
        self._passed_columns = self._position - newline - 1 + (self._passed_columns if newline < 0 else 0)
        pieces = [self._window[self._position : -1]]
        missing = len(pieces[0])
        check_row_length(missing, self.line)
        for chunk in self._chunks:
            pieces.append(chunk)
            missing -= len(chunk)
            if missing <= 0:
                pieces.append(_MORE)
                break
        self._window, self._position = "".join(pieces), 0

    def _is_cut_at(self, position: int) -> bool:
        return position + _LONGEST_TOKEN >= len(self._window) and self._window.endswith(_MORE)

    def _move_to(self, position: int) -> None:
        self.line += self._window.count("\n", self._position, position)
        self._position = position

    def peek(self) -> str:
        """Returns the next character that is not space, or nothing at the end."""
        while True:
            if space := _SPACE.match(self._window, self._position):
                self._move_to(space.end())
            if (character := self._window[self._position : self._position + 1]) != _MORE:
                return character
            self._extend()

    def _skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self._position += 1
        return found

    def _decode(self, offset: int = 0) -> tuple[Any, int]:
        """Returns the value after the cursor and where it ends, without moving."""
        while True:
            space = _SPACE.match(self._window, self._position + offset)
            try:
                value, end = JSON_DECODER.raw_decode(self._window, space.end() if space else 0)
                if not self._is_cut_at(end):
                    return value, end
            except json.JSONDecodeError as error:
                if not self._is_cut_at(error.pos):
                    raise
            self._extend()

    def row(self) -> FileRow:
        self.peek()
        line = self.line
        try:
            value, end = self._decode()
        except json.JSONDecodeError as error:
            self._move_to(error.pos)
            column = error.colno + (self._passed_columns if error.lineno == 1 else 0)
            cause = f"{error.msg.removesuffix(' at')} at line {self.line}, column {column}"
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
        with suppress(ValueError):  # reading the rows reports it
            return is_message(self._decode(offset=1)[0])
        return False

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        """Yields at each member of the array or object here, for the caller to read it."""
        self._skip(opening)
        while not self._skip(closing):
            yield
            if not self._skip(",") and self.peek() != closing:
                cause = "a comma is missing" if self.peek() else f"the file ends before its {closing}"
                raise RowError(f"this is not valid JSON ({cause}). Correct it", self.line)

    def items(self) -> Iterator[FileRow]:
        return (self.row() for _ in self._members("[", "]"))

    def values(self) -> Iterator[FileRow]:
        """Yields the items of the array here, or else the one value."""
        return self.items() if self.peek() == "[" else iter([self.row()])

    def each_key(self) -> Iterator[str]:
        """Yields each key of the object here, with the cursor at its value, for the caller to read it."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise RowError("this is not valid JSON (a key needs double quotes). Correct it", self.line)
            key = self.row().value
            if not self._skip(":"):
                raise RowError("this is not valid JSON (a colon is missing). Correct it", self.line)
            yield key
