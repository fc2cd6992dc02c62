"""Reads the rows of a table as spreadsheets save it: any common separator, perhaps under a title."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice

from ssd_runtime.wording import counted
from ssd_tune.workloads.layouts import LENGTH_KEYS, PROMPT_KEYS, REQUEST_KEYS
from ssd_tune.workloads.rows import MAX_ROW_CHARACTERS, FileRow, RowError, Text, lines_of, listed, same_name

HEADER_WITHIN_LINES = 30
_LONGEST_HEADER = 100_000  # characters
_LENGTH_KEYS = tuple(prompt for prompt, _ in LENGTH_KEYS)
_OTHER_KEYS = (*REQUEST_KEYS, *_LENGTH_KEYS)
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is part of the prompt
_SEPARATOR_LINE = re.compile(r'"?sep=.?"?\s*', re.IGNORECASE)  # Excel's


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def is_plain(self) -> bool:
        """Whether every cell is a word or two, as the names of columns are."""
        return all(re.fullmatch(r"[\w#-]+( \w+)?", name) for name in self.names)


def starts_as_table(text: Text) -> bool:
    """Tells whether a file of no stated format has a header. "Problem, my car will not start" is none."""
    lines = _lines_as_headers(text)
    header = _find_header(lines, (*PROMPT_KEYS, *_LENGTH_KEYS))
    if header is None or not header.is_plain:
        return False
    if len(header.names) == 1:
        return header.line == 1
    if header is lines[0] or header.separator == "\t":
        return True
    if all(each.separator != header.separator for each in lines if each.line > header.line):
        return False
    raise RowError(
        "this may be a table's header under a title, or one of the prompts. Add workload.format=csv, or "
        "workload.format=text for one prompt on each line",
        header.line,
    )


def _find_header(lines: list[Header], wanted: Collection[str]) -> Header | None:
    """Returns the first line that names the prompt's column. A lone name above a wider header is a title."""
    headers = [each for each in lines if _among(each.names, wanted)]
    adjoining = [each for each in headers if each.line <= headers[0].line + 2 and len(each.names) > 1]
    return next(iter(adjoining or headers), None)


def _among(names: list[str], wanted: Collection[str]) -> list[str]:
    return [name for name in names if any(same_name(name, each) for each in wanted)]


def _is_a_row_of_data(header: Header, lines: list[Header]) -> bool:
    """Tells whether the supposed header is a row whose cell says "question", under an unknown header.

    The lines above it are then as wide as it is, which a title is not.
    """
    above = {each.line: each for each in lines if len(each.names) == len(header.names) > 1}
    first = header.line
    while first - 1 in above:
        first -= 1
    return first < header.line and above[first].is_plain


def _lines_as_headers(text: Text) -> list[Header]:
    headers = []
    for number, line in enumerate(islice(lines_of(text()), HEADER_WITHIN_LINES), 1):
        if line.strip() and not _SEPARATOR_LINE.fullmatch(line):
            splits, start = [], line[:_LONGEST_HEADER]
            for separator in _NO_SEPARATOR + _SEPARATORS:
                with suppress(csv.Error):
                    cells = next(csv.reader([start], delimiter=separator, skipinitialspace=True))
                    splits.append(Header(number, separator, cells))
            if splits:
                headers.append(max(splits, key=lambda header: len(header.cells)))
    return headers


class CsvRows:
    def __init__(self, text: Text, field: str | None, warn: Callable[[str], None]) -> None:
        lines = _lines_as_headers(text)
        wanted = (field, field.partition(".")[0]) if field else PROMPT_KEYS
        header = _find_header(lines, wanted) or (None if field else _find_header(lines, _OTHER_KEYS))
        if header is None or (field is None and _is_a_row_of_data(header, lines)):
            raise _no_header(lines, field)
        if twice := [name for name in _among(header.names, wanted) if header.names.count(name) > 1]:
            raise RowError(f"two columns are named {twice[0]!r}. Rename one", header.line)
        if any(each.names for each in lines if each.line < header.line):
            warn(f"the header is on line {header.line}; the lines above were read as a title, not as prompts")
        self._text, self._header = text, header

    def __iter__(self) -> Iterator[FileRow]:
        header = self._header
        lines = islice(lines_of(self._text()), header.line - 1, None)
        typed_header = next(lines)
        padded = header.separator + " " in typed_header or any(cell != cell.strip() for cell in header.cells)
        names = [cell.strip() for cell in header.cells]
        while not names[-1]:
            names.pop()
        for line, cells in _records(lines, header, padded):
            if [cell.lstrip("\ufeff").strip() for cell in cells[: len(names)]] == names:
                continue  # files that were joined repeat their header
            if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
                raise RowError(
                    f"the row has {counted(len(cells), 'cell')}, but the header has {len(names)}. Complete "
                    f"or remove it, and put double quotes around text that holds {header.separator!r}",
                    line,
                )
            yield FileRow(line, dict(zip(names, cells, strict=False)))


def _records(lines: Iterator[str], header: Header, padded: bool) -> Iterator[tuple[int, list[str]]]:
    """Yields the records below the header that are not blank, and the line on which each starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=padded, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, [cell.strip() for cell in cells] if padded else cells
            line = header.line + reader.line_num + 1
    except csv.Error:
        message = 'a quote is not closed where its cell ends. Write a quote in text as ""'
        raise RowError(message, line) from None


def _no_header(lines: list[Header], field: str | None) -> RowError:
    if not lines:
        return RowError("the file holds no prompts. Give one that has some", 1)
    likeliest = max(lines, key=lambda header: len(header.cells))
    found = f"The columns seem to be {listed(likeliest.names)}."
    if field:
        close = get_close_matches(field, likeliest.names, n=1)
        hint = f"Did you mean {close[0]!r}? " if close else ""
        return RowError(f"no column is named {field!r}. {hint}{found} Correct workload.field", likeliest.line)
    return RowError(
        f"no column has a name such as 'prompt' or 'question'. {found} Add workload.field=NAME or a header "
        "row; for one prompt on each line, add workload.format=text",
        likeliest.line,
    )
