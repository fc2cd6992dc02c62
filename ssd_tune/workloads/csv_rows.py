"""Reads the rows of a table as spreadsheets save it: any common separator, perhaps under a title."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice

from ssd_tune.workloads.rows import PROMPT_KEYS, FileRow, RowError, lines_of, listed, plain_name

HEADER_WITHIN_LINES = 30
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


def starts_as_table(text: str) -> bool:
    """Tells whether a file of no stated format has a header. "Problem, my car will not start" is none."""
    header = _find_header(text, None)
    if header is None or not header.is_plain:
        return False
    return header.line == 1 or len(header.names) > 1


def _find_header(text: str, field: str | None) -> Header | None:
    """Returns the first line that names the prompt's column. A lone name above a wider header is a title."""
    wanted = _prompt_columns(field)
    headers = [each for each in _lines_as_headers(text) if wanted.intersection(map(plain_name, each.names))]
    adjoining = [each for each in headers if each.line <= headers[0].line + 2 and len(each.names) > 1]
    return next(iter(adjoining or headers), None)


def _is_a_row_of_data(header: Header, text: str) -> bool:
    """Tells whether the supposed header is a row whose cell says "question", under an unknown header.

    The lines above it are then as wide as it is, which a title is not.
    """
    above = {each.line: each for each in _lines_as_headers(text) if len(each.names) == len(header.names) > 1}
    first = header.line
    while first - 1 in above:
        first -= 1
    return first < header.line and above[first].is_plain


def _prompt_columns(field: str | None) -> set[str]:
    return {plain_name(field)} if field else set(PROMPT_KEYS)


def _lines_as_headers(text: str) -> Iterator[Header]:
    for number, line in enumerate(islice(lines_of(text), HEADER_WITHIN_LINES), 1):
        if line.strip() and not _SEPARATOR_LINE.fullmatch(line):
            splits = []
            for separator in _NO_SEPARATOR + _SEPARATORS:
                with suppress(csv.Error):
                    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                    splits.append(Header(number, separator, cells))
            if splits:
                yield max(splits, key=lambda header: len(header.cells))


def csv_rows(text: str, field: str | None, warn: Callable[[str], None]) -> Iterator[FileRow]:
    if not text.strip():
        return
    header = _find_header(text, field)
    if header is None or (field is None and _is_a_row_of_data(header, text)):
        raise _no_header(text, field)
    lines = lines_of(text)
    above = [line for line in islice(lines, header.line - 1) if not _SEPARATOR_LINE.fullmatch(line)]
    if any(line.strip(_SEPARATORS + ' "\n') for line in above):
        warn(f"the header is on line {header.line}; what stands above it was read as a title, not as prompts")
    typed_header = next(lines)
    padded = header.separator + " " in typed_header or any(cell != cell.strip() for cell in header.cells)
    names = [cell.strip() for cell in header.cells]
    while not names[-1]:
        names.pop()
    used = _prompt_columns(field)
    if twice := [name for name in names if plain_name(name) in used and names.count(name) > 1]:
        raise RowError(f"two columns are named {twice[0]!r}. Rename one", header.line)
    for line, cells in _records(lines, header, padded):
        if [cell.lstrip("\ufeff").strip() for cell in cells[: len(names)]] == names:
            continue  # files that were joined repeat their header
        if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            noun = "cell" if len(cells) == 1 else "cells"
            raise RowError(
                f"the row has {len(cells)} {noun}, but the header has {len(names)}. "
                f"Complete or remove it, and put double quotes around text that holds {header.separator!r}",
                line,
            )
        yield FileRow(line, dict(zip(names, cells, strict=False)))


def _records(lines: Iterator[str], header: Header, padded: bool) -> Iterator[tuple[int, list[str]]]:
    """Yields the records below the header that are not blank, and the line on which each starts."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**30))  # the prompt's own limit has a better message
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


def _no_header(text: str, field: str | None) -> RowError:
    likeliest = max(_lines_as_headers(text), key=lambda header: len(header.cells), default=Header(1, ",", []))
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
