"""Measures the memory and the time that it takes to read a large workload file of each format."""

import argparse
import csv
import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.tables import print_table
from ssd_tune.workloads import load_workload

MIB = 2**20
# The emoji makes Python store four bytes for each character of any string that holds it.
_SENTENCE = "Explain, step by step, why the nightly backup of the shared folder failed again. "
_EMOJI = "\N{GRINNING FACE}"


def write(path: Path, rows: int, characters: int) -> None:
    prompts = (f"{row} {_EMOJI} {_SENTENCE * (characters // len(_SENTENCE))}" for row in range(rows))
    requests = ({"request": {"messages": [{"role": "user", "content": text}]}} for text in prompts)
    lines = (json.dumps(request, ensure_ascii=False) for request in requests)
    with path.open("w", encoding="utf-8", newline="\r\n") as file:
        if path.suffix == ".csv":
            file.write("id,prompt\n")
            csv.writer(file, lineterminator="\n").writerows(enumerate(prompts))
        elif path.suffix == ".json":  # all on one line
            file.write('{"data": [' + next(lines))
            file.writelines(f", {line}" for line in lines)
            file.write("]}")
        else:
            file.writelines(f"{line}\n" for line in (prompts if path.suffix == ".txt" else lines))


def read(path: Path) -> tuple[float, float]:
    """Returns the MiB that reading adds to this process's peak (on Linux), and the seconds."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    load_workload(path=path)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=300, help="of text in each file")
    parser.add_argument("--characters", type=int, default=3000, help="in each prompt")
    arguments = parser.parse_args()
    rows = []
    for suffix in ("jsonl", "json", "csv", "txt"):
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            path = Path(folder, f"prompts.{suffix}")
            write(path, arguments.mib * MIB // arguments.characters, arguments.characters)
            added, seconds = fresh.submit(read, path).result()
            rows.append((suffix, f"{path.stat().st_size / MIB:.0f}", f"{added:.0f}", f"{seconds:.1f}"))
    print_table(("Format", "File, MiB", "Added peak memory, MiB", "Seconds"), rows)


if __name__ == "__main__":
    main()
