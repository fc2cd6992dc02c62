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
_CONTEXT = 512  # positions that attention is timed on
_WORTH_REPEATING = 4  # times the budget that a cached result had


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
    """`hardware` is a JSON value that names the device, for the cache's key.

    What the time does not reach keeps its default tile.
    """
    if seconds <= 0 or not backend.tile_choices(shapes.head):
        return TileResult()
    deadline = time.monotonic() + seconds
    space, shares = load_space(backend.numerics.backend, config_dir), _shares(shapes, backend)
    choices = {shape: space.choices(backend, shape) for shape in shares}
    setting = hardware, backend.numerics, TILE_SCHEMA, _versions()
    keys = {shape: (setting, shape.key, choices[shape]) for shape in shares}
    recalled = {shape: _recall(cache, keys[shape], seconds) for shape in shares}
    found = {shape: findings for shape, (findings, _) in recalled.items()}

    waiting = [shape for shape in shares if not set(row_counts) <= set(found[shape])]
    for index, shape in enumerate(waiting):
        now = time.monotonic()
        if now >= deadline:
            break
        if progress:
            progress(shape.key)
        share = shares[shape] / sum(shares[each] for each in waiting[index:])
        budget = min(seconds, recalled[shape][1])
        tuner = ShapeTuner(open_bench(backend, shape, context=_CONTEXT), choices[shape], found[shape], seed)
        try:
            tuner.tune(row_counts, now + share * (deadline - now))
        finally:  # an interrupted pass keeps what it has
            if cache and tuner.findings:
                cache.put(_PASS, keys[shape], {"budget": budget, "findings": tuner.findings})
        found[shape] = tuner.findings
        del tuner  # frees its copies of the weights before the next are made

    found = {shape: findings for shape, findings in found.items() if findings}
    return TileResult(
        {
            shape.key: _tiles(backend, shape, row_counts, {n: f.tile for n, f in found[shape].items()})
            for shape in found
        },
        {
            shape.key: _tiles(backend, shape, row_counts, {n: f.runner_up for n, f in found[shape].items()})
            for shape in found
        },
        tuple(
            KernelGain(
                shape.key,
                rows,
                each.default_seconds,
                each.tuned_seconds,
                each.trials,
                rows in recalled[shape][0],
            )
            for shape, findings in found.items()
            for rows, each in sorted(findings.items())
            if rows in row_counts
        ),
    )


def _shares(shapes: ModelShapes, backend: Backend) -> dict[Shape, float]:
    """Largest first, by the bytes that a pass reads. The root leaves the small kernels enough for a study."""
    read: dict[Shape, int] = {
        shape: calls * shape.inputs * shape.outputs * (1 + shape.gated) * BYTES[shape.format]
        for shape, calls in shapes.linear_calls.items()
    }
    read[shapes.attention] = _CONTEXT * shapes.kv_bytes_per_token(backend.numerics.kv)
    return {shape: math.sqrt(read[shape]) for shape in sorted(read, key=read.__getitem__, reverse=True)}


def _versions() -> list[str]:
    return [
        each.version for name in ("ssd-tune", "torch", "triton") for each in metadata.distributions(name=name)
    ]


def _recall(cache: PassCache | None, key: object, seconds: float) -> tuple[dict[int, TileChoice], float]:
    """A shape's findings, and the budget of the pass that made them."""
    entry = cache.get(_PASS, key) if cache else None
    if entry is None or seconds > _WORTH_REPEATING * entry["budget"]:
        return {}, seconds
    return {int(rows): TileChoice(**fields) for rows, fields in entry["findings"].items()}, entry["budget"]


def _tiles(
    backend: Backend, shape: Shape, row_counts: Sequence[int], tuned: Mapping[int, Tile]
) -> dict[int, Tile]:
    """A count that was not studied is listed with its default, or it would take a larger count's tile."""
    some = next(iter(tuned.values()))
    order = {name: some[name] for name in backend.order_parameters(shape) if backend.numerics.deterministic}
    tiles = {
        rows: tuned.get(rows) or {**backend.default_tile(shape, rows), **order} for rows in sorted(row_counts)
    }
    return {
        rows: tile
        for rows, tile in tiles.items()
        if rows in tuned or not backend.tile_problem(shape, rows, tile)
    }
