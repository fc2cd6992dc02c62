"""Our own configs: a search for each precision."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ssd_runtime import EngineError, InputError

SEARCHES = {
    16: ("budget=5m",),
    8: ("budget=150s", "model.quantize=int8"),
    4: ("budget=150s", "model.quantize=int4"),
}
"""By the target's bits. A rounded target runs about twice as fast, so it needs half the budget."""


def searched(words: Sequence[str], bits: int, out: Path) -> Path:
    """Returns the config of a search with these words. One that has finished is not run again."""
    folder, words = out / f"search-{bits}", [*SEARCHES[bits], *words]
    finished = folder / "finished.txt"
    if not finished.exists() or finished.read_text().splitlines() != words:
        finished.unlink(missing_ok=True)
        command = [sys.executable, "-m", "ssd_tune", "search", *words, f"out={folder}"]
        if status := subprocess.run(command, stdout=sys.stderr, check=False).returncode:
            raise (InputError if status == 2 else EngineError)(f"The search in {bits} bits did not finish.")
        finished.write_text("\n".join(words))
    return folder / "tuned.json"
