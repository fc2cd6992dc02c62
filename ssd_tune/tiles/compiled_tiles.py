"""Has one shape's tiles compiled before its studies need them, and tells a study which it can time now."""

import time
from collections.abc import Container, Sequence

from ssd_kernels.backend import Backend
from ssd_kernels.profiling.shape_bench import plain_tile
from ssd_kernels.tiles import Shape, Tile
from ssd_runtime.models.tiling import held_parameters
from ssd_tune.tiles.compile_pool import CompileJob, CompilePool
from ssd_tune.tiles.space import Choices, TileGrid, TileKey

_PLANNED = 64  # tiles for each study
_PROPOSAL_PRIORITY = 1  # as for the baseline's neighbours


class CompiledTiles:
    def __init__(
        self, pool: CompilePool, backend: Backend, architecture: int, shape: Shape, row_counts: Sequence[int]
    ) -> None:
        self._pool, self._backend, self._architecture = pool, backend, architecture
        self._shape, self._row_counts = shape, row_counts
        self._order_names = held_parameters(backend, shape)
        self._asked: dict[int, dict[TileKey, tuple[CompileJob, CompileJob]]] = {}  # by row count
        self._proposals: list[CompileJob] = []
        self._neighbours: list[CompileJob] = []

    def plan(self, row_counts: Sequence[int], choices: Choices, order: Tile) -> None:
        """Queues the tiles nearest to each study's baseline. With no `order`, the first study chooses it."""
        jobs: dict[CompileJob, int] = {}
        for rows in row_counts:
            baseline = {**self._backend.default_tile(self._shape, rows), **order}
            self._asked[rows] = {}
            for tile, steps in TileGrid(choices, baseline, held=order).nearest(_PLANNED).items():
                jobs = dict.fromkeys(self._ask(rows, tile), steps) | jobs
            order = {name: baseline[name] for name in self._order_names}
        self._pool.submit(jobs)
        self._neighbours = [job for job, steps in jobs.items() if steps <= 1]

    def await_neighbours(self, deadline: float) -> None:
        """Waits until the planned tiles one step from a baseline are compiled, or until the deadline."""
        while time.monotonic() < deadline and any(job not in self._pool.finished for job in self._neighbours):
            self._pool.poll(deadline - time.monotonic())

    def nearest(
        self, rows: int, grid: TileGrid, wanted: TileKey, tried: Container[TileKey], deadline: float
    ) -> TileKey | None:
        """Returns `wanted` if it is compiled. If not, queues it and returns the nearest new tile that is.

        It waits only if there is none, and returns None if the deadline comes first.
        """
        asked, finished = self._asked[rows], self._pool.finished
        self._pool.poll()
        self._proposals = [job for job in self._proposals if job not in finished]
        # Later studies need the other half of the pool.
        if wanted not in asked and len(self._proposals) <= self._pool.size // 2:
            jobs = self._ask(rows, wanted)
            self._proposals.append(jobs[0])
            self._pool.submit(dict.fromkeys(jobs, _PROPOSAL_PRIORITY))
        while True:
            new = {tile: jobs for tile, jobs in asked.items() if tile not in tried}
            if ready := [tile for tile, jobs in new.items() if all(job in finished for job in jobs)]:
                return min(ready, key=lambda tile: grid.steps(tile, wanted))
            if time.monotonic() >= deadline or not new:
                return None
            self._pool.poll(deadline - time.monotonic())

    def problem(self, rows: int, tile: TileKey) -> str | None:
        """Returns why a tile that `nearest` gave cannot run."""
        return self._pool.finished[self._asked[rows][tile][0]]

    def _ask(self, rows: int, tile: TileKey) -> list[CompileJob]:
        """Returns the jobs of the tile, of its `plain_tile`, and of each row count's default in its order.

        The tile's bits are checked against the second, and its order of sums is timed on the others.
        """
        backend, order = self._backend, {name: value for name, value in tile if name in self._order_names}

        def job(count: int, values: Tile) -> CompileJob:
            key = tuple((name, values[name]) for name, _ in tile)
            return CompileJob(
                self._architecture, backend.fast_paths, backend.numerics, self._shape, count, key
            )

        own = job(rows, dict(tile)), job(rows, plain_tile(backend, self._shape, rows, dict(tile)))
        self._asked[rows][tile] = own
        return [*own, *(job(n, {**backend.default_tile(self._shape, n), **order}) for n in self._row_counts)]
