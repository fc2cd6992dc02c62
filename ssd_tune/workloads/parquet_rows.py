"""Reads the rows of a Parquet file, a batch at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ssd_runtime.errors import InputError
from ssd_tune.workloads.rows import FileRow

_BATCH_ROWS = 256


def _without_nulls(value: Any) -> Any:
    """Drops null keys, since Parquet gives every object of a column all the keys of the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


class ParquetRows:
    def __init__(self, path: Path) -> None:
        self._path = path

    def __iter__(self) -> Iterator[FileRow]:
        try:
            from pyarrow import ArrowException, parquet
        except ImportError:
            remedy = "Install ssd-tune[parquet], or export it as JSONL."
            raise InputError(f"{self._path}: Parquet needs pyarrow. {remedy}", "workload.path") from None
        try:
            with parquet.ParquetFile(self._path) as file:
                rows = (row for batch in file.iter_batches(_BATCH_ROWS) for row in batch.to_pylist())
                yield from (FileRow(number, _without_nulls(row)) for number, row in enumerate(rows, 1))
        except (ArrowException, OSError, ValueError) as error:
            cause = str(error).rstrip(". ")[:200]
            raise InputError(f"{self._path} cannot be read as Parquet: {cause}.", "workload.path") from None
