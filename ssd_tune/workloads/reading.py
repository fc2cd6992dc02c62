"""Reads the prompts of a workload file. A row that cannot be used is an error, never a silent gap."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from ssd_runtime.errors import InputError
from ssd_runtime.files.text import MIB, read_text
from ssd_tune.workloads.conversations import ConversationReader, Turns
from ssd_tune.workloads.csv_rows import csv_rows, starts_as_table
from ssd_tune.workloads.json_rows import json_rows
from ssd_tune.workloads.rows import FileRow, RowError, text_rows
from ssd_tune.workloads.settings import Format, WorkloadSettings

MAX_BYTES = 1024 * MIB
MAX_ROWS = 1_000_000
MAX_PROMPT_CHARACTERS = 4_000_000
_FORMATS: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json"}
_FORMATS |= {".csv": "csv", ".tsv": "csv"}
_EXPORT_FIRST = (".parquet", ".arrow", ".xlsx", ".xls", ".ods", ".zip", ".zst", ".bz2", ".xz", ".pkl")
_STARTS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*["{\[])')


def read_conversations(path: Path, settings: WorkloadSettings) -> list[Turns]:
    reader = ConversationReader(settings.field)
    conversations: list[Turns] = []
    skipped: list[str] = []
    try:
        for count, row in enumerate(_rows(path, settings), 1):
            if count > MAX_ROWS:
                raise RowError(f"more than the limit of {MAX_ROWS:,} rows. Give a sample of them", row.line)
            try:
                conversations.append(_checked(reader.read(row.value)))
            except RowError as error:
                if not settings.skip_bad_rows:
                    hint = ". workload.skip_bad_rows=true leaves such rows out" if conversations else ""
                    raise RowError(f"{error}{hint}", row.line) from None
                skipped.append(f"line {row.line}: {error}")
    except RowError as error:
        raise InputError(f"{path}, line {error.line}: {error}.", "workload.path") from None
    if not conversations:
        cause = f"The first row is on {skipped[0]}" if skipped else "Give a file that has some"
        raise InputError(f"{path} holds no prompts. {cause}.", "workload.path")
    if skipped:
        total = len(skipped) + len(conversations)
        _warn(path, f"left out {len(skipped):,} of {total:,} rows. The first is on {skipped[0]}")
    return conversations


def _warn(path: Path, text: str) -> None:
    warnings.warn(f"{path}: {text}.", stacklevel=2)


def _rows(path: Path, settings: WorkloadSettings) -> Iterator[FileRow]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name its files: workload.path=[A,B].", "workload.path")
    if not path.exists() and re.search("[,*]", str(path)):
        remedy = "List several files as workload.path=[A,B]."
        raise InputError(f"{path} does not exist. {remedy}", "workload.path")
    if suffix in _EXPORT_FIRST:
        raise InputError(f"{path}: {suffix} files are not read. Export it as JSONL or CSV.", "workload.path")
    text = read_text(path, MAX_BYTES)
    form = settings.format or _FORMATS.get(suffix) or _format_by_content(path, suffix, text, settings.field)
    if form == "csv":
        return csv_rows(text, settings.field, lambda message: _warn(path, message))
    return text_rows(text) if form == "text" else json_rows(text, settings.field)


def _format_by_content(path: Path, suffix: str, text: str, field: str | None) -> Format:
    """Tells the format from the text, since tables and JSON saved as .txt must not be read line by line."""
    if _STARTS_AS_JSON.match(text):
        return "json"
    if field or starts_as_table(text):
        return "csv"
    if suffix not in ("", ".txt", ".text"):
        remedy = "Add workload.format=jsonl, json, csv or text."
        raise InputError(f"Cannot tell the format of {path}. {remedy}", "workload.format")
    return "text"


def _checked(turns: Turns) -> Turns:
    if sum(len(content) for _, content in turns) > MAX_PROMPT_CHARACTERS:
        raise RowError(f"the prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters. Shorten it")
    try:
        for _, content in turns:
            content.encode()
    except UnicodeEncodeError:
        raise RowError("the prompt holds half of a surrogate pair. Correct its \\u escape") from None
    return turns
