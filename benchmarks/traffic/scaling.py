"""The time and the memory to read and simulate a trace, and one that is ten times as long."""

import random
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

from benchmarks.findings import Finding
from benchmarks.scheduling.scaling import MadeUpCosts
from ssd_runtime import Capacity, Policy, Strategy
from ssd_runtime.spec import ModelSource
from ssd_tune.measure.traffic import Arrivals
from ssd_tune.simulation import Server
from ssd_tune.workloads import load_workload
from ssd_tune.workloads.fitting import tokenize_workload
from ssd_tune.workloads.simulating import Script

_ABOUT_TEN = 12


def scaling(target: ModelSource, rows: int, scratch: Path) -> Iterator[Finding]:
    found = []
    for count in (rows // 10, rows, 10 * rows):  # the first only loads the libraries
        path = _write(scratch / "trace.csv", count)
        start = time.process_time()
        _read_and_simulate(path, target)
        seconds = time.process_time() - start
        tracemalloc.start()
        _read_and_simulate(path, target)
        found.append((seconds, tracemalloc.get_traced_memory()[1] / 2**20))
        tracemalloc.stop()
    for index, (name, unit) in enumerate((("Time", "s"), ("Python's peak memory", "MiB"))):
        short, long = found[1][index], found[2][index]
        text = f"{short:.1f} {unit} for {rows:,} rows, {long:.1f} for {10 * rows:,}: {long / short:.1f}×"
        yield Finding(name, text, "about 10× at most", long <= _ABOUT_TEN * short)


def _write(path: Path, count: int) -> Path:
    """Writes made-up requests in Azure's layout, three a second."""
    draw = random.Random(0)
    rows = (
        f"{n / 3 + draw.random():.3f},{draw.randint(100, 1400)},{draw.randint(20, 280)}" for n in range(count)
    )
    path.write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    return path


def _read_and_simulate(path: Path, target: ModelSource) -> None:
    traffic = tokenize_workload(load_workload(path=path, rate="trace"), target).traffic_at(Arrivals())
    capacity = Capacity(max_batch=32, kv_pages=4096, prefill_chunk=512)
    script = Script.of_traffic(traffic, [each.max_tokens for each in traffic.requests], capacity.page_size)
    script.arriving(traffic, Arrivals()).run(Server(capacity, Policy.always(Strategy("sd")), MadeUpCosts()))
