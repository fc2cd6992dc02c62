"""Shares a time budget among a model's shapes, and keeps what each study finds."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from ssd_kernels.backend import Backend
from ssd_kernels.numerics import BYTES
from ssd_kernels.profiling import open_bench
from ssd_kernels.tiles import TILE_SCHEMA, Shape, Tile, TileTable
from ssd_runtime.models.config import ModelShapes
from ssd_tune.cache import PassCache
from ssd_tune.tiles.shape_tuning import ShapeTuner, TileChoice
from ssd_tune.tiles.space import load_space

_PASS = "tiles"
_PACKAGES = ("ssd-tune", "torch", "triton")
_CONTEXT = 512  # positions that attention is timed on
_WORTH_REPEATING = 4  # a cached result is redone once the budget is over this many times its own


@dataclass(frozen=True)
class KernelGain:
    shape: str
    rows: int
    default_seconds: float
    tuned_seconds: float
    trials: int
    cached: bool


@dataclass(frozen=True)
class TileResult:
    table: TileTable = field(default_factory=dict)
    runners_up: TileTable = field(default_factory=dict)
    """Second choices, with the same order of sums."""
    gains: tuple[KernelGain, ...] = ()


@dataclass(frozen=True)
class _CacheEntry:
    budget: float
    """The seconds of the pass that found these tiles."""
    findings: dict[int, TileChoice]


def tune_tiles(
    backend: Backend,
    shapes: ModelShapes,
    row_counts: Sequence[int],
    seconds: float,
    *,
    hardware: object,
    cache: PassCache | None = None,
    seed: int = 0,
    config_dir: Path | None = None,
    progress: Callable[[str], None] | None = None,
) -> TileResult:
    """Returns the fastest tiles found in `seconds`. A shape that is not reached keeps its default tile.

    `hardware` is a JSON value that names the device, for the cache's key.
    """
    if seconds <= 0 or not backend.tile_choices(shapes.head):
        return TileResult()
    deadline = time.monotonic() + seconds
    space, shares = load_space(backend.numerics.backend, config_dir), _shares(shapes, backend)
    choices = {shape: space.choices(backend, shape) for shape in shares}
    versions = [each.version for name in _PACKAGES for each in metadata.distributions(name=name)]
    setting = hardware, backend.numerics, TILE_SCHEMA, versions
    keys = {shape: (setting, shape.key, choices[shape]) for shape in shares}
    recalled = {shape: _recall(cache, keys[shape], seconds) for shape in shares}
    found = {shape: entry.findings for shape, entry in recalled.items()}

    waiting = [shape for shape in shares if not set(row_counts) <= set(found[shape])]
    for index, shape in enumerate(waiting):
        now = time.monotonic()
        if now >= deadline:
            break
        if progress:
            progress(shape.key)
        share = shares[shape] / sum(shares[each] for each in waiting[index:])
        budget = min(seconds, recalled[shape].budget)
        tuner = ShapeTuner(open_bench(backend, shape, context=_CONTEXT), choices[shape], found[shape], seed)
        try:
            tuner.tune(row_counts, now + share * (deadline - now))
        finally:  # an interrupted pass keeps what it has
            if cache and tuner.findings:
                cache.put(_PASS, keys[shape], _CacheEntry(budget, tuner.findings))
        found[shape] = tuner.findings
        del tuner  # frees its copies of the weights before the next are made

    table, runners_up, gains = {}, {}, []
    for shape, findings in found.items():
        if not findings:
            continue
        best = {rows: each.tile for rows, each in findings.items()}
        second = {rows: each.runner_up for rows, each in findings.items()}
        table[shape.key] = _tiles(backend, shape, row_counts, best)
        runners_up[shape.key] = _tiles(backend, shape, row_counts, second)
        for rows in sorted(findings.keys() & row_counts):
            each, cached = findings[rows], rows in recalled[shape].findings
            gain = KernelGain(shape.key, rows, each.default_seconds, each.tuned_seconds, each.trials, cached)
            gains.append(gain)
    return TileResult(table, runners_up, tuple(gains))


def _shares(shapes: ModelShapes, backend: Backend) -> dict[Shape, float]:
    """Returns each shape's weight in the time budget, largest first.

    The weight is the square root of the bytes that a pass reads, so that small kernels still get a study.
    """
    read: dict[Shape, int] = {}
    for shape, calls in shapes.linear_calls.items():
        matrices = 2 * calls if shape.gated else calls
        read[shape] = matrices * shape.inputs * shape.outputs * BYTES[shape.format]
    read[shapes.attention] = _CONTEXT * shapes.kv_bytes_per_token(backend.numerics.kv)
    return {shape: math.sqrt(read[shape]) for shape in sorted(read, key=read.__getitem__, reverse=True)}


def _recall(cache: PassCache | None, key: object, seconds: float) -> _CacheEntry:
    """Returns a shape's cached tiles, or an empty entry if there are none that this budget should keep."""
    entry = cache.get(_PASS, key, _CacheEntry) if cache else None
    return entry if entry and seconds <= _WORTH_REPEATING * entry.budget else _CacheEntry(seconds, {})


def _tiles(
    backend: Backend, shape: Shape, row_counts: Sequence[int], tuned: Mapping[int, Tile]
) -> dict[int, Tile]:
    """Returns a tile for each row count: the tuned one, or else the default.

    Without an entry of its own, a row count would take the tile of a larger count.
    """
    some = next(iter(tuned.values()))
    order = {name: some[name] for name in backend.order_parameters(shape) if backend.numerics.deterministic}
    tiles = {}
    for rows in sorted(row_counts):
        tile = tuned.get(rows) or {**backend.default_tile(shape, rows), **order}
        if rows in tuned or not backend.tile_problem(shape, rows, tile):
            tiles[rows] = tile
    return tiles
