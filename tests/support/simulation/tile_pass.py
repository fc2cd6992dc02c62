"""The real tile pass on a simulated H100 and its host, with a clock that only the costs below move.

Tiles share a binary when Triton's own key says so. Every cost is an assumption: none was timed on a GPU.
"""

import heapq
import math
import random
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

from ssd_kernels.backend import Backend
from ssd_kernels.numerics import Numerics
from ssd_kernels.profiling.shape_bench import plain_tile
from ssd_kernels.triton import backend as triton_backend
from ssd_kernels.triton.launcher import DryLauncher
from ssd_kernels.triton.resources import specialise
from ssd_tune.tiles import tuning
from support.clocks import tile_clock

NUMERICS = Numerics("triton", "bf16", "bf16")
COMPILE = {"linear": 0.6, "attention": 2.3}
CACHE_HIT, START = 0.01, 5.0  # to read a compiled binary; for a compiler's process to import torch
OPEN_BENCH = {"linear": 0.4, "attention": 0.1}
CHECK = 0.02  # with Optuna's time and the loading of the binary
CAPTURE_CALL = 200e-6
BANDWIDTH, LAUNCH = 2.8e12, 4.5e-6


@cache
def binary(shape, rows, tile):
    keys = []

    def note(launch, architecture):
        keys.append(specialise(launch, architecture).key)
        return SimpleNamespace(problem=None)

    with patch.object(triton_backend, "resources", note):
        triton_backend.TritonBackend(NUMERICS, DryLauncher(90)).tile_problem(shape, rows, dict(tile))
    return tuple(keys)


class Node(triton_backend.TritonBackend):
    def __init__(self):
        super().__init__(NUMERICS, DryLauncher(90))
        self.clock = self.started = 0.0
        self.cache = {}  # when each binary reaches the disk
        self.spent = Counter()  # by op

    def compiled_at(self, start, shape, rows, tile):
        key = binary(shape, rows, tile)
        if self.cache.get(key, math.inf) <= start:
            return start + CACHE_HIT
        self.cache[key] = min(self.cache.get(key, math.inf), start + COMPILE[shape.op])
        return start + COMPILE[shape.op]

    def tile_problem(self, shape, rows, tile):
        key = tuple((name, tile[name]) for name in self.tile_choices(shape))
        self.spend(shape, self.compiled_at(self.clock, shape, rows, key) - self.clock)
        return Backend.tile_problem(self, shape, rows, tile)

    def spend(self, shape, seconds):
        self.clock += seconds
        self.spent[shape.op] += seconds

    def load(self, shapes, row_counts):
        """An engine's load compiles the default tiles."""
        for shape in (*shapes.linear_calls, shapes.attention):
            for rows in row_counts:
                self.tile_problem(shape, rows, self.default_tile(shape, rows))
        self.spent.clear()

    @contextmanager
    def installed(self):
        roofline = SimpleNamespace(seconds=lambda bench, rows: bench.nbytes / BANDWIDTH * 0.9)
        with ExitStack() as patches:
            patches.enter_context(tile_clock(lambda: self.clock))
            patches.enter_context(patch.multiple(tuning, open_bench=Bench, Roofline=lambda _: roofline))
            yield


class Bench:
    def __init__(self, backend, shape, context):
        self.backend, self.shape = backend, shape
        self.nbytes = shape.nbytes if shape.op == "linear" else 4 * shape.kv_heads * context * shape.head_dim
        self._copies = min(768, math.ceil(2**30 / self.nbytes))
        backend.spend(shape, OPEN_BENCH[shape.op])

    def check(self, rows, tile):
        self.backend.tile_problem(self.shape, rows, plain_tile(self.backend, self.shape, rows, tile))
        self.backend.spend(self.shape, CHECK)
        return SimpleNamespace(ok=True)

    def timer(self, rows, tile=None):
        seconds = self._seconds(rows, tile)
        self.backend.spend(self.shape, self._copies * CAPTURE_CALL)
        return lambda: self.backend.spend(self.shape, self._copies * seconds) or seconds

    def seconds(self, rows, tile=None, samples=9):
        timer = self.timer(rows, tile)
        return min(timer() for _ in range(samples))

    def _seconds(self, rows, tile):
        """Each value that is not the default's changes the time by -6% to +12%."""
        default = self.backend.default_tile(self.shape, rows)
        changed = [pair for pair in (tile or default).items() if pair not in default.items()]
        factor = math.prod(random.Random(f"{self.shape.key}{pair}").uniform(0.94, 1.12) for pair in changed)
        return factor * (self.nbytes / BANDWIDTH + LAUNCH * (1 if self.shape.op == "linear" else 2))


class Pool:
    """Stands in for `CompilePool`: each process runs its own tiles' jobs, by priority."""

    def __init__(self, node, size):
        self._node, self.size, self.finished = node, size, {}
        self._queues, self._free = [[] for _ in range(size)], [node.clock + START] * size
        self._running, self._homes, self._numbers = {}, {}, {}

    def submit(self, jobs):
        self.poll()
        for job in sorted(jobs, key=jobs.get):
            if job not in self._numbers:
                home = self._homes.setdefault(job.tile, len(self._homes)) % self.size
                self._numbers[job] = len(self._numbers)
                heapq.heappush(self._queues[home], (jobs[job], self._numbers[job], self._node.clock, job))

    def poll(self, timeout=0):
        node, count, end = self._node, len(self.finished), self._node.clock + timeout
        while True:
            for home, queue in enumerate(self._queues):
                while queue and self._free[home] <= node.clock:
                    _, _, queued, job = heapq.heappop(queue)
                    start = max(self._free[home], queued)
                    self._running[job] = self._free[home] = node.compiled_at(
                        start, job.shape, job.rows, job.tile
                    )
            for job in [job for job, ended in self._running.items() if ended <= node.clock]:
                self.finished[job] = None
                del self._running[job]
            if len(self.finished) > count or node.clock >= end:
                return
            node.clock = min([end, *self._running.values(), *(t for t in self._free if t > node.clock)])


def simulate(shapes, row_counts, seconds, processes, load_seconds):
    """Returns the pass's result, and its node. With no `processes`, tiles are compiled as they are tried."""
    node = Node()
    with node.installed():
        node.load(shapes, row_counts)
        if processes and load_seconds:
            pool = Pool(node, processes)
            tuning.compile_ahead(pool, node, shapes, (8, 1), None)
            node.clock += load_seconds
            pool.poll()
        pool, node.started = Pool(node, processes) if processes else None, node.clock
        return tuning.tune_tiles(node, shapes, row_counts, seconds, hardware="", pool=pool), node
