"""Searches that a benchmark needs, kept so that it can resume."""

import sys
from collections.abc import Sequence
from pathlib import Path

from ssd_runtime import EngineError
from ssd_tune.cache import PassCache, digest_of
from ssd_tune.results.search_record import SearchRecord, read_record
from ssd_tune.search import search
from ssd_tune.search.passes.freeze.files import report_path


def searched(words: Sequence[str], out: Path) -> SearchRecord:
    """Runs a search with these words in a folder of its own under `out`, unless it has finished there."""
    finished, folder = PassCache(out), out.absolute() / f"search-{digest_of(words)[:12]}"
    results = finished.get("searches", words, Path)
    if results is None or not results.exists():
        print("ssd-tune search", *words, f"out={folder}", file=sys.stderr)
        record = search([*words, f"out={folder}"], progress=lambda text, _: print(text, file=sys.stderr))
        print(*record.evidence.warnings, record.evidence.verdict, sep="\n", file=sys.stderr)
        if record.interrupted or not record.config_path:
            raise EngineError("The search did not finish. The same command resumes.")
        finished.put("searches", words, results := report_path(folder, record).parent)
    return read_record(results)
