"""Chooses where a search's results go, and writes them so that no earlier result is lost."""

import hashlib
from contextlib import suppress
from pathlib import Path

from ssd_runtime.errors import InputError
from ssd_runtime.files.atomic import write_together
from ssd_runtime.frozen import FrozenConfig, read_frozen
from ssd_runtime.frozen.storage import format_json, to_document
from ssd_tune.results import search_record
from ssd_tune.results.search_record import SearchRecord, read_record, record_json

CONFIG_NAME = "tuned.json"


def config_path(out: Path, record: SearchRecord) -> Path:
    """Returns the frozen file's path: in a subfolder if it misses limits, or `out` holds a better result."""
    if record.interrupted and _holds_finished_search(out):
        return out / "unconfirmed" / CONFIG_NAME
    if record.limits_met is False:
        return out / "nearest" / CONFIG_NAME
    with suppress(InputError):
        if not record.evidence.confirmed and read_frozen(out / CONFIG_NAME).confirmed:
            return out / "unconfirmed" / CONFIG_NAME
    return out / CONFIG_NAME


def report_path(out: Path, record: SearchRecord) -> Path:
    """Returns the report's path: in `out`, unless the report there belongs to a result that stays."""
    from ssd_tune.report.search import FILE_NAME  # matplotlib is slow to import

    beside_config = Path(record.config_path).parent if record.config_path else out / "unconfirmed"
    taken = (out / CONFIG_NAME).is_file() or (not _is_finished(record) and _holds_finished_search(out))
    return (beside_config if taken else out) / FILE_NAME


def write_results(out: Path, record: SearchRecord, config: FrozenConfig | None) -> Path:
    """Writes all the files or none, and returns the report's path. Those that they replace go to earlier/."""
    from ssd_tune.report.search import search_page

    report = report_path(out, record)
    contents = {report.with_name(search_record.FILE_NAME): record_json(record) + "\n"}
    if config and record.config_path:
        contents[Path(record.config_path)] = format_json(to_document(config)) + "\n"
    earlier = dict(_earlier_copy(path) for path in contents if path.is_file())
    write_together({**earlier, **contents, report: search_page(record)})
    return report


def _earlier_copy(path: Path) -> tuple[Path, bytes]:
    content = path.read_bytes()
    return path.parent / "earlier" / f"{path.stem}-{hashlib.sha256(content).hexdigest()[:12]}.json", content


def _is_finished(record: SearchRecord) -> bool:
    return record.config_path is not None and not record.interrupted


def _holds_finished_search(out: Path) -> bool:
    try:
        return _is_finished(read_record(out))
    except InputError:
        return False
