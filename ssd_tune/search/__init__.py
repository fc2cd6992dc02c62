"""The search: from models, hardware and a workload to a frozen file."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ssd_tune.results.search_record import SearchRecord


def search(
    overrides: Mapping[str, Any] | Sequence[str] = (),
    /,
    *,
    progress: Callable[[str, float | None], None] | None = None,
    config_dir: Path | str | None = None,
    **settings: Any,
) -> SearchRecord:
    """Runs `ssd-tune search` from Python. It writes the same files and prints nothing.

        record = search({"workload.concurrency": [1, 4]}, model="smollm2", budget="5m", out="run")

    `overrides` are dotted keys or words of the command line. `progress` gets a line of text and the share
    of the budget that is spent. Raises InputError, OSError for a full disk, or EngineError if nothing could
    be measured. An interrupt and unmet limits are not errors: see `interrupted` and `limits_met`.
    """
    from ssd_tune.search.command_line import command_for
    from ssd_tune.search.pipeline import run_search
    from ssd_tune.search.settings import SearchSettings
    from ssd_tune.settings.loading import load_settings, parse_words

    given = dict(overrides) if isinstance(overrides, Mapping) else parse_words(SearchSettings, overrides)
    given = {name.removesuffix("_"): value for name, value in (given | settings).items()}
    folder = Path(config_dir).expanduser() if config_dir else None
    command = command_for(given | ({"config_dir": folder} if folder else {}))
    return run_search(load_settings(SearchSettings, given, folder), command, progress, folder)
