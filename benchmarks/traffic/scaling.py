"""The time and the memory to read and simulate a trace, and one that is ten times as long."""

import random
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

from benchmarks.findings import Finding
from ssd_runtime import Capacity, Policy, Strategy
from ssd_runtime.spec import ModelSource
from ssd_tune.measure.traffic import Arrivals
from ssd_tune.simulation import Server, Work
from ssd_tune.workloads import load_workload
from ssd_tune.workloads.fitting import tokenize_workload
from ssd_tune.workloads.simulating import SimulatedLoad

_ABOUT_TEN = 12
_RATES = {"A light load": 3, "Overload": 100}  # requests a second


class MadeUpCosts:
    """The times need only be plausible: it is the simulator that is measured."""

    def step_seconds(self, work: Work) -> float:
        rows = work.batch + work.speculating * work.strategy.lookahead + work.prefill_tokens
        return 0.01 + 1e-4 * rows + 0.003 * bool(work.speculating)

    def draft_prefill_seconds(self, start: int, end: int) -> float:
        return 0.001 + 1e-5 * (end - start)

    def round_tokens(self, strategy: Strategy, request: int) -> float:
        return 2.5


def scaling(target: ModelSource, rows: int, scratch: Path) -> Iterator[Finding]:
    _read_and_simulate(_write(scratch / "trace.csv", 100, 1), target)  # loads the libraries
    for load, rate in _RATES.items():
        found = [_measure(_write(scratch / "trace.csv", count, rate), target) for count in (rows, 10 * rows)]
        for name, unit, short, long in zip(
            ("time", "Python's peak memory"), ("s", "MiB"), *found, strict=True
        ):
            text = f"{short:.1f} {unit} for {rows:,} rows, {long:.1f} for {10 * rows:,}: {long / short:.1f}×"
            yield Finding(f"{load}: {name}", text, "about 10× at most", long <= _ABOUT_TEN * short)


def _measure(path: Path, target: ModelSource) -> tuple[float, float]:
    """Returns seconds and MiB, from two runs, since tracing memory is slow."""
    start = time.process_time()
    _read_and_simulate(path, target)
    seconds = time.process_time() - start
    tracemalloc.start()
    _read_and_simulate(path, target)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 2**20


def _write(path: Path, count: int, rate: float) -> Path:
    """Writes made-up requests in Azure's layout."""
    draw = random.Random(0)
    rows = (
        f"{n / rate + draw.random():.3f},{draw.randint(100, 1400)},{draw.randint(20, 280)}"
        for n in range(count)
    )
    path.write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    return path


def _read_and_simulate(path: Path, target: ModelSource) -> None:
    traffic = tokenize_workload(load_workload(path=path, rate="trace"), target).traffic_at(Arrivals())
    capacity = Capacity(max_batch=32, kv_pages=4096, prefill_chunk=512)
    load = SimulatedLoad.of_traffic(
        traffic, [each.max_tokens for each in traffic.requests], capacity.page_size
    )
    load.arriving(traffic, Arrivals()).run(Server(capacity, Policy.always(Strategy("sd")), MadeUpCosts()))
