"""Processes that compile GPU tiles into Triton's cache on disk, while their parent loads or times others."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass

from ssd_kernels.numerics import Numerics
from ssd_kernels.tiles import Shape
from ssd_runtime.errors import EngineError
from ssd_runtime.hardware.host import probe_cpu, probe_memory
from ssd_runtime.hardware.machine import GIB
from ssd_runtime.workers.messages import encode_json
from ssd_runtime.workers.process import WorkerProcess
from ssd_tune.tiles.space import TileKey

log = logging.getLogger(__name__)

_WORKER = "ssd_tune.tiles.compile_worker"
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
_MOST_PROCESSES = 32
_MEMORY_EACH = 2 * GIB  # over twice what one takes
_TIMEOUT = 120.0


@dataclass(frozen=True)
class CompileJob:
    architecture: int
    fast_paths: tuple[str, ...]
    numerics: Numerics
    shape: Shape
    rows: int
    tile: TileKey


def spare_processes(busy_cores: int) -> int:
    """Returns how many compilers can each have a core, within any container's limits. At least one."""
    cores = probe_cpu().fast_cores - busy_cores
    return max(1, min(_MOST_PROCESSES, cores, probe_memory().available // _MEMORY_EACH))


class CompilePool:
    """Starts its processes with the first job. It has no thread, which could hold up a timing."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.finished: dict[CompileJob, str | None] = {}
        """Why each tile cannot run, or None if it can. `poll` adds to it."""
        self._numbers: dict[CompileJob, int] = {}
        self._waiting: dict[WorkerProcess, dict[int, CompileJob]] = {}
        self._process_of_tile: dict[TileKey, int] = {}

    def submit(self, jobs: Mapping[CompileJob, int]) -> None:
        """Queues each new job with its priority. Low ones run first."""
        self.poll()
        jobs = {job: priority for job, priority in jobs.items() if job not in self._numbers}
        while jobs and len(self._waiting) < self.size:
            self._waiting[self._start()] = {}
        processes = list(self._waiting)
        batches: dict[WorkerProcess, list[object]] = {}
        for job in sorted(jobs, key=jobs.__getitem__):
            # A tile is often one binary for several shapes and row counts, so one process gets all of them.
            process = processes[
                self._process_of_tile.setdefault(job.tile, len(self._process_of_tile)) % self.size
            ]
            number = self._numbers[job] = len(self._numbers)
            self._waiting[process][number] = job
            batches.setdefault(process, []).append([jobs[job], number, job])
        for process, batch in batches.items():
            try:
                process.send(0, encode_json(batch), timeout=_TIMEOUT)
            except EngineError as error:
                self._lose(process, error)

    def poll(self, timeout: float = 0) -> None:
        """Collects the jobs that have ended. If none has, waits up to `timeout` for one."""
        while answered := self._answered(timeout):
            timeout = 0
            for process in answered:
                try:
                    number, problem = process.receive(_TIMEOUT).json()
                except EngineError as error:
                    self._lose(process, error)
                else:
                    self.finished[self._waiting[process].pop(number)] = problem

    def close(self) -> None:
        """Ends the processes. What they have compiled stays in the cache."""
        for process in self._waiting:
            process.kill()
        self._waiting.clear()
        self._numbers.clear()

    def _start(self) -> WorkerProcess:
        return WorkerProcess(_WORKER, "tile compiler", environment=_ENVIRONMENT)

    def _answered(self, timeout: float) -> list[WorkerProcess]:
        busy = [process for process, jobs in self._waiting.items() if jobs]
        deadline = time.monotonic() + timeout
        while not (ready := [each for each in busy if each.link.readable()]) and time.monotonic() < deadline:
            time.sleep(0.005)
        return ready

    def _lose(self, process: WorkerProcess, error: EngineError) -> None:
        """Gives up a dead process's tiles: any of them may be what crashed the compiler."""
        lost = self._waiting.pop(process)
        log.warning("%s Its %d tiles are left out.", error, len(lost))
        self.finished |= dict.fromkeys(lost.values(), str(error))
        process.kill()
