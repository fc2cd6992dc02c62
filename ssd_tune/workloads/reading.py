"""Reads the requests of a workload file. A row that cannot be used is an error, never a silent gap."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ssd_runtime.errors import InputError
from ssd_runtime.files.text import MIB, text_chunks
from ssd_runtime.wording import counted
from ssd_tune.workloads.conversations import Conversation, ConversationReader
from ssd_tune.workloads.csv_rows import CsvRows, starts_as_table
from ssd_tune.workloads.json_rows import JsonRows
from ssd_tune.workloads.options import Holders
from ssd_tune.workloads.parquet_rows import ParquetRows
from ssd_tune.workloads.requests import length_keys, read_decoding, read_lengths, read_time
from ssd_tune.workloads.rows import (
    AmbiguousError,
    FileRow,
    RowError,
    Text,
    TextRows,
    is_empty,
)
from ssd_tune.workloads.settings import Format, WorkloadSettings
from ssd_tune.workloads.workload import Prompt, Request

MAX_BYTES = 1024 * MIB
MAX_ROWS = 1_000_000
MAX_PROMPT_CHARACTERS = 4_000_000
SURVEYED_ROWS = 1000
_MOST_NAMED = 8
_FORMATS: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json"}
_FORMATS |= {".csv": "csv", ".tsv": "csv"}
_EXPORT_FIRST = (".parquet", ".arrow", ".xlsx", ".xls", ".ods", ".zip", ".zst", ".bz2", ".xz", ".pkl")
_STARTS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*["{\[])')


class Row(NamedTuple):
    request: Request
    paths: list[str]
    """The fields that its prompt or its lengths were read from."""
    ignored: list[str]
    """The fields that were not read. Only a file's first rows list them."""
    line: int


def read_rows(path: Path, settings: WorkloadSettings) -> Iterator[Row]:
    """Yields each row as a request. At the end, warns of what was left out."""
    try:
        yield from _requests(path, settings)
    except RowError as error:
        raise InputError(f"{_place(path, settings, error.line)}: {error}.", "workload.path") from None


def _requests(path: Path, settings: WorkloadSettings) -> Iterator[Row]:
    rows, explicit = _rows(path, settings), frozenset(settings.given)
    is_trace = not settings.field and any(length_keys(row.value) for row in islice(rows, 1))
    surveyed = islice(rows, 0 if is_trace else SURVEYED_ROWS)
    reader = ConversationReader(settings.field, surveyed, isinstance(rows, JsonRows | ParquetRows))
    left_out: Counter[str] = Counter()
    count, skipped, first_skipped, unanswered = 0, 0, "", 0
    for count, row in enumerate(rows, 1):
        if count > MAX_ROWS:
            raise RowError(f"more than the limit of {MAX_ROWS:,} rows. Give a sample of them", row.line)
        try:
            if is_trace:
                holders: Holders = [(row.value, "")]
                request, paths = read_lengths(row.value, explicit)
                read = list(paths)
            else:
                conversation = reader.read(row)
                holders, paths, read = conversation.holders, conversation.paths, list(conversation.paths)
                prompt = _checked(conversation, settings.chat, _place(path, settings, row.line))
                request = Request(prompt, read_decoding(holders, explicit, read), read_time(holders)[1])
                for name in dict.fromkeys(conversation.left_out):
                    if name in left_out or len(left_out) <= _MOST_NAMED:
                        left_out[name] += 1
        except AmbiguousError as error:
            raise RowError(str(error), row.line) from None
        except RowError as error:
            if not settings.skip_bad_rows:
                hint = ". workload.skip_bad_rows=true leaves such rows out" if reader.finds_prompts else ""
                raise RowError(f"{error}{hint}", row.line) from None
            skipped, first_skipped = skipped + 1, first_skipped or f"line {row.line}: {error}"
            continue
        if request is None:
            unanswered += 1
        else:
            yield Row(request, paths, _ignored(holders, read) if count <= SURVEYED_ROWS else [], row.line)
    if skipped + unanswered == count:
        cause = f"The first row is on {first_skipped}" if skipped else "Give a file that has some"
        raise InputError(f"{path} holds no prompts. {cause}.", "workload.path")
    if skipped:
        _warn(path, f"left out {skipped:,} of {count:,} rows. The first is on {first_skipped}")
    if unanswered:
        _warn(path, f"left out {unanswered:,} of {count:,} rows, whose prompt or answer has no tokens")
    if left_out:
        named = [f"{name} ({counted(rows, 'row')})" for name, rows in left_out.items()]
        if len(named) > _MOST_NAMED:
            named[_MOST_NAMED:] = ["and more"]
        _warn(path, f"this text is left out of the prompts: {', '.join(named)}")


def _ignored(holders: Holders, read: list[str]) -> list[str]:
    paths = (prefix + key for holder, prefix in holders for key in holder if not is_empty(holder[key]))
    return [path for path in paths if not any(f"{each}.".startswith(f"{path}.") for each in read)]


def _place(path: Path, settings: WorkloadSettings, line: int) -> str:
    return f"{path}, {'row' if _is_parquet(path, settings) else 'line'} {line}"


def _is_parquet(path: Path, settings: WorkloadSettings) -> bool:
    return settings.format == "parquet" if settings.format else path.name.lower().endswith(".parquet")


def _warn(path: Path, text: str) -> None:
    warnings.warn(f"{path}: {text}.", stacklevel=2)


def _rows(path: Path, settings: WorkloadSettings) -> Iterable[FileRow]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name its files: workload.path=[A,B].", "workload.path")
    if not path.exists() and re.search("[,*]", str(path)):
        remedy = "List several files as workload.path=[A,B]."
        raise InputError(f"{path} does not exist. {remedy}", "workload.path")
    if _is_parquet(path, settings):
        return ParquetRows(path)
    if suffix in _EXPORT_FIRST:
        raise InputError(f"{path}: {suffix} files are not read. Export it as JSONL or CSV.", "workload.path")
    text = _text_of(path)
    form = settings.format or _FORMATS.get(suffix) or _format_by_content(path, suffix, text, settings.field)
    if form == "csv":
        return CsvRows(text, settings.field, partial(_warn, path))
    return TextRows(text) if form == "text" else JsonRows(text, settings.field)


def _text_of(path: Path) -> Text:
    if path.is_file():
        return partial(text_chunks, path, MAX_BYTES)
    kept = [chunk.encode() for chunk in text_chunks(path, MAX_BYTES)]  # a pipe can be read only once
    return lambda: map(bytes.decode, kept)


def _format_by_content(path: Path, suffix: str, text: Text, field: str | None) -> Format:
    """Tells the format from the text, since tables and JSON saved as .txt must not be read line by line."""
    if _STARTS_AS_JSON.match(next(text(), "")):
        return "json"
    if field or starts_as_table(text):
        return "csv"
    if suffix not in ("", ".txt", ".text"):
        remedy = "Add workload.format=jsonl, json, csv, text or parquet."
        raise InputError(f"Cannot tell the format of {path}. {remedy}", "workload.format")
    return "text"


def _checked(conversation: Conversation, chat: bool, origin: str) -> Prompt:
    prompt = Prompt.of(conversation.messages, conversation.options, chat, origin)
    texts = [message["content"] for message in conversation.messages]
    if sum(map(len, texts)) + len(prompt.extras) > MAX_PROMPT_CHARACTERS:
        raise RowError(f"the prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters. Shorten it")
    try:
        prompt.extras.decode()
        for text in texts:
            text.encode()
    except UnicodeError:
        raise RowError("the prompt holds half of a surrogate pair. Correct its \\u escape") from None
    if prompt.extras:
        from ssd_tune.workloads.chats import as_chat  # `--help` needs none of its libraries

        try:
            as_chat(conversation.messages, conversation.options)
        except InputError as error:
            raise RowError(f"the server would refuse it. {str(error).rstrip('.')}") from None
    return prompt
