"""From a workload file to its prompts. A row that cannot be used is an error, never a gap."""

from pathlib import Path

from ssd_runtime.errors import InputError
from ssd_tune.text_files import MIB, read_text
from ssd_tune.workloads.conversations import FieldChooser, Turns, conversation_of
from ssd_tune.workloads.rows import Row, RowError, csv_rows, json_rows, text_rows
from ssd_tune.workloads.settings import Format

MAX_BYTES = 1024 * MIB
MAX_ROWS = 1_000_000
MAX_PROMPT_CHARACTERS = 4_000_000
_FORMATS: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json"}
_FORMATS |= {".csv": "csv", ".tsv": "csv", ".txt": "text", ".text": "text"}


def read_conversations(path: Path, field: str | None = None, format: Format | None = None) -> list[Turns]:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name its files: workload.path=[A,B].", "workload.path")
    format = format or _format_by_name(path)
    text = read_text(path, MAX_BYTES)
    chooser = FieldChooser(field)
    conversations: list[Turns] = []
    try:
        if format == "csv":
            rows = csv_rows(text, field)
        else:
            rows = text_rows(text) if format == "text" else json_rows(text, field)
        for row in rows:
            if len(conversations) == MAX_ROWS:
                raise RowError(f"more than the limit of {MAX_ROWS:,} rows. Give a sample of them", row.line)
            conversations.append(_conversation(row, chooser))
    except RowError as error:
        raise InputError(f"{path}, line {error.line}: {error}.", "workload.path") from None
    if not conversations:
        raise InputError(f"{path} holds no prompts. Give a file that has some.", "workload.path")
    return conversations


def _format_by_name(path: Path) -> Format:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _FORMATS and path.exists():
        raise InputError(
            f"Cannot tell the format of {path} from its name. If it is JSONL, JSON, CSV or text, add "
            "workload.format=jsonl, json, csv or text. Otherwise export it as one of those.",
            "workload.format",
        )
    return _FORMATS.get(suffix, "text")  # reading reports a missing file


def _conversation(row: Row, chooser: FieldChooser) -> Turns:
    try:
        turns = conversation_of(row.value, chooser)
        size = sum(len(content) for _, content in turns)
        if size > MAX_PROMPT_CHARACTERS:
            raise RowError(
                f"the prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters. Shorten it"
            )
        for _, content in turns:
            content.encode()
    except UnicodeEncodeError:
        raise RowError(
            "the prompt holds half of a surrogate pair. Correct its \\u escape", row.line
        ) from None
    except RowError as error:
        raise RowError(str(error), row.line) from None
    return turns
