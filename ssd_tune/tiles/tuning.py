"""Shares a time budget among a model's shapes, and keeps what each study finds."""

import hashlib
import math
import time
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import ssd_kernels
from ssd_kernels.backend import Backend
from ssd_kernels.profiling import Roofline, open_bench
from ssd_kernels.tiles import Shape, Tile, TileTable
from ssd_runtime.models.shapes import ModelShapes
from ssd_runtime.models.tiling import held_parameters
from ssd_tune.cache import PassCache
from ssd_tune.measure import Interval
from ssd_tune.tiles.compile_pool import CompilePool
from ssd_tune.tiles.compiled_tiles import CompiledTiles
from ssd_tune.tiles.shape_tuning import ShapeTuner, TileChoice
from ssd_tune.tiles.space import Choices, load_space

if TYPE_CHECKING:
    from ssd_kernels.triton.backend import TritonBackend

Result = TypeVar("Result")

_PASS = "tiles"
_PACKAGES = ("ssd-tune", "torch", "triton")
_KERNELS = Path(ssd_kernels.__file__).parent
_CONTEXT = 512  # positions that attention is timed on
_WORTH_REPEATING = 4  # a cached result is redone once the budget is over this many times its own
_SURVEY_SHARE = 0.25  # the most time for finding which shapes have most to gain
_START_SHARE = 0.4  # the most for that and for compiling the first tiles
_LEAST_SAVING = 0.01  # of a pass's kernel time. No trial could tell less from the default tiles


@dataclass(frozen=True)
class KernelGain:
    shape: str
    rows: int
    default_seconds: float
    tuned_seconds: float
    trials: int
    cached: bool
    speedup: Interval | None = None
    """The default's seconds over the tuned tile's. None where the default was kept."""


@dataclass(frozen=True)
class TileResult:
    table: TileTable = field(default_factory=dict)
    runners_up: TileTable = field(default_factory=dict)
    """Second choices, with the same order of sums."""
    gains: tuple[KernelGain, ...] = ()

    def joined(self, other: "TileResult") -> "TileResult":
        tables = {**self.table, **other.table}, {**self.runners_up, **other.runners_up}
        return TileResult(*tables, self.gains + other.gains)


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
    pool: CompilePool | None = None,
) -> TileResult:
    """Returns the fastest tiles found in at most `seconds`, for the shapes where they beat the default.

    `row_counts` has the most important first.
    `hardware` is a JSON value that names the device, for the cache's key.
    On a GPU, `pool` compiles tiles while others are timed. Without one, each is compiled as it is tried.
    """
    if seconds <= 0 or not row_counts or not backend.tile_choices(shapes.head):
        return TileResult()
    deadline = time.monotonic() + seconds
    choices = _choices(backend, shapes, config_dir)
    versions = [each.version for name in _PACKAGES for each in metadata.distributions(name=name)]
    setting = hardware, backend.numerics, _kernels_digest(), versions
    keys = {shape: (setting, shape.key, choices[shape]) for shape in choices}
    entries = {shape: _cached(cache, keys[shape], seconds) for shape in choices}
    found = {shape: entry.findings for shape, entry in entries.items()}

    roofline, opening = Roofline(backend), dict.fromkeys(choices, 0.0)

    def missing(shape: Shape) -> list[int]:
        return [rows for rows in row_counts if rows not in found[shape]]

    compiled = _compile(pool, backend, choices, {shape: missing(shape) for shape in choices}) if pool else {}

    def with_tuner(shape: Shape, work: Callable[[ShapeTuner], Result]) -> Result:
        """Runs `work` on a tuner for the shape. Its bench is large, so only one is open at a time."""
        start, bench = time.monotonic(), open_bench(backend, shape, context=_CONTEXT)
        opening[shape] = time.monotonic() - start
        tuner = ShapeTuner(bench, roofline, choices[shape], found[shape], seed, compiled.get(shape))
        try:
            return work(tuner)
        finally:  # an interrupted pass keeps what it has
            found[shape] = tuner.findings
            if cache and tuner.findings:
                budget = min(seconds, entries[shape].budget)
                cache.put(_PASS, keys[shape], _CacheEntry(budget, tuner.findings))

    calls, to_gain, reserved = calls_per_pass(shapes), {}, dict.fromkeys(choices, 0.0)
    for shape in filter(missing, choices):
        if time.monotonic() < deadline - (1 - _SURVEY_SHARE) * seconds:
            survey = with_tuner(shape, partial(ShapeTuner.survey, rows=missing(shape)[0]))
            to_gain[shape] = calls[shape.key] * survey.headroom
            reserved[shape] = opening[shape] + survey.study_seconds if survey.needs_study else 0.0
    for tiles in compiled.values():  # or the first study, which has most to gain, would find none ready
        tiles.await_neighbours(deadline - (1 - _START_SHARE) * seconds)
    waiting = sorted(filter(missing, choices), key=lambda shape: -to_gain.get(shape, 0))
    # Each shape gets the time of one study, and the rest goes by the square roots of what it could gain.
    least = min(filter(None, to_gain.values()), default=1)
    weights = [math.sqrt(to_gain.get(shape) or least) for shape in waiting]
    for index, shape in enumerate(waiting):
        now = time.monotonic()
        if now + 2 * (opening[shape] or max(opening.values())) >= deadline:
            continue  # no time to open its bench and then use it
        if progress:
            progress(shape.key)
        spare = max(0.0, deadline - now - sum(reserved[each] for each in waiting[index:]))
        end = min(deadline, now + reserved[shape] + weights[index] / sum(weights[index:]) * spare)
        with_tuner(shape, partial(ShapeTuner.tune, row_counts=row_counts, share_end=end, deadline=deadline))

    cached = {shape: entry.findings.keys() for shape, entry in entries.items()}
    return _result(backend, shapes, row_counts, found, cached)


def compile_ahead(
    pool: CompilePool,
    backend: Backend,
    shapes: ModelShapes,
    row_counts: Sequence[int],
    config_dir: Path | None,
) -> None:
    """Queues the tiles that `tune_tiles` would try first. The back end need only know its architecture."""
    choices = _choices(backend, shapes, config_dir)
    _compile(pool, backend, choices, dict.fromkeys(choices, row_counts))


def _compile(
    pool: CompilePool, backend: Backend, choices: Mapping[Shape, Choices], rows: Mapping[Shape, Sequence[int]]
) -> dict[Shape, CompiledTiles]:
    architecture = (
        cast("TritonBackend", backend).launcher.architecture if backend.numerics.backend == "triton" else None
    )
    if architecture is None:
        return {}
    compiled = {shape: CompiledTiles(pool, backend, architecture, shape, rows[shape]) for shape in choices}
    for shape, tiles in compiled.items():
        tiles.plan(rows[shape], choices[shape], order={})
    return compiled


def _result(
    backend: Backend,
    shapes: ModelShapes,
    row_counts: Sequence[int],
    found: Mapping[Shape, Mapping[int, TileChoice]],
    cached_counts: Mapping[Shape, Container[int]],
) -> TileResult:
    table, runners_up, gains = {}, {}, []
    for shape, findings in found.items():
        asked = {rows: findings[rows] for rows in sorted(findings.keys() & row_counts)}
        for rows, each in asked.items():
            cached = rows in cached_counts[shape]
            default_seconds = each.tuned_seconds * each.speedup.value
            speedup = None if each.tile == backend.default_tile(shape, rows) else each.speedup
            gains.append(
                KernelGain(shape.key, rows, default_seconds, each.tuned_seconds, each.trials, cached, speedup)
            )
        if any(each.tile != backend.default_tile(shape, rows) for rows, each in asked.items()):
            best = {rows: each.tile for rows, each in asked.items()}
            second = {rows: each.runner_up for rows, each in asked.items()}
            table[shape.key] = _tiles(backend, shape, row_counts, best)
            runners_up[shape.key] = _tiles(backend, shape, row_counts, second)
    if all(_saving(shapes, gains, rows) < _LEAST_SAVING for rows in row_counts):
        kept = (replace(each, tuned_seconds=each.default_seconds, speedup=None) for each in gains)
        return TileResult(gains=tuple(kept))
    return TileResult(table, runners_up, tuple(gains))


def calls_per_pass(shapes: ModelShapes) -> dict[str, int]:
    return {shape.key: count for shape, count in shapes.calls.items()}


def _saving(shapes: ModelShapes, gains: Sequence[KernelGain], rows: int) -> float:
    """Returns the share of their time that tiles save, in the kernels that were timed at this row count."""
    calls, timed = calls_per_pass(shapes), [each for each in gains if each.rows == rows]
    default = sum(calls[each.shape] * each.default_seconds for each in timed)
    return 1 - sum(calls[each.shape] * each.tuned_seconds for each in timed) / default if timed else 0.0


def _choices(backend: Backend, shapes: ModelShapes, config_dir: Path | None) -> dict[Shape, Choices]:
    """Returns each shape's tile values: the products' by the bytes that a pass reads, after attention's.

    Attention reads least, but is furthest from its roofline, and its bench is the quickest to open.
    """
    space, calls = load_space(backend.numerics.backend, config_dir), shapes.linear_calls
    products = sorted(calls, key=lambda shape: calls[shape] * shape.bytes_read(1), reverse=True)
    ops: list[Shape] = [*shapes.attention_calls, *products]
    return {shape: space.choices(backend, shape) for shape in ops}


def _kernels_digest() -> str:
    """Changes with any kernel or default tile. Installs from git can differ in those under one version."""
    sources = sorted(path for path in _KERNELS.rglob("*") if path.suffix in (".py", ".c", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _cached(cache: PassCache | None, key: object, seconds: float) -> _CacheEntry:
    """Returns a shape's cached tiles, or an empty entry if there are none that this budget should keep."""
    entry = cache.get(_PASS, key, _CacheEntry) if cache else None
    return entry if entry and seconds <= _WORTH_REPEATING * entry.budget else _CacheEntry(seconds, {})


def _tiles(
    backend: Backend, shape: Shape, row_counts: Sequence[int], tuned: Mapping[int, Tile]
) -> dict[int, Tile]:
    """Returns a tile for each row count: the tuned one, or else the default.

    Without an entry of its own, a row count could take the tile of a slightly larger count.
    """
    some = next(iter(tuned.values()))
    order = {name: some[name] for name in held_parameters(backend, shape)}
    tiles = {}
    for rows in sorted(row_counts):
        tile = tuned.get(rows) or {**backend.default_tile(shape, rows), **order}
        if rows in tuned or not backend.tile_problem(shape, rows, tile):
            tiles[rows] = tile
    return tiles
