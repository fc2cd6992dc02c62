"""One Optuna study: the tiles of one shape at one row count."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from scipy.special import bdtr

from ssd_kernels.errors import InvalidTile
from ssd_kernels.profiling import ShapeBench
from ssd_kernels.tiles import Tile
from ssd_tune.measure import Interval, alternate
from ssd_tune.tiles.compiled_tiles import CompiledTiles
from ssd_tune.tiles.space import TileGrid, TileKey

log = logging.getLogger(__name__)

Timer = Callable[[], float]

_MOST_TRIALS = 48
_PATIENCE = 16  # tiles in a row that do not gain on the best, after which a study ends
_SEARCH_SHARE = 0.65  # of a study's time; timing the finalists takes the rest
_FINALISTS = 3
_TRIAL_ROUNDS, _MOST_FINAL_ROUNDS = 3, 60
_LEAST_GAIN = 0.015
_LUCK = 0.001  # the chance that a tile no faster than the baseline wins; a pass has up to 100 finalists
_INFEASIBLE = 100.0  # a time ratio, as TPE learns nothing from a failed trial


@dataclass(frozen=True)
class TileFinalist:
    tile: Tile
    speedup: Interval
    """Over the baseline."""
    wins: bool
    """Whether it beat the baseline by a margin, and in more rounds than luck would give it."""


@dataclass(frozen=True)
class TileRanking:
    finalists: tuple[TileFinalist, ...]
    """The winners, fastest first, then the baseline, then the others."""
    baseline_seconds: float
    trials: int


def tile_is_usable(bench: ShapeBench, rows: int, tile: Tile) -> bool:
    """Returns whether the tile runs and matches the reference. No tile is timed before this holds."""
    if bench.backend.tile_problem(bench.shape, rows, tile):
        return False
    try:
        check = bench.check(rows, tile)
    except InvalidTile:
        return False
    if not check.ok:
        message = "Dropped the tile %s of %s at %d rows: its error is %.2g."
        log.warning(message, tile, check.name, rows, check.error)
    return check.ok


def run_study(
    bench: ShapeBench, rows: int, grid: TileGrid, seconds: float, seed: int, compiled: CompiledTiles | None
) -> TileRanking:
    start, baseline = time.monotonic(), dict(grid.baseline)
    baseline_timer = bench.timer(rows, baseline)
    ratios = _search(bench, rows, grid, baseline_timer, start + _SEARCH_SHARE * seconds, seed, compiled)
    faster = [key for key in sorted(ratios, key=ratios.__getitem__) if ratios[key] < 1 - _LEAST_GAIN]
    tiles = [dict(key) for key in faster[:_FINALISTS]]
    timers = [baseline_timer, *(bench.timer(rows, tile) for tile in tiles)]
    # The trials' own samples chose the finalists, so only new ones can judge them.
    ranking = rank_tiles([baseline, *tiles], timers, start + seconds if tiles else -math.inf)
    return replace(ranking, trials=len(ratios))


def rank_tiles(
    tiles: Sequence[Tile], timers: Sequence[Timer], deadline: float, most_rounds: int = _MOST_FINAL_ROUNDS
) -> TileRanking:
    """Times the tiles in turn, and judges each against the first."""
    baseline, (base, *others) = tiles[0], _time_in_turn(timers, deadline, most=most_rounds)
    finalists = [TileFinalist(baseline, Interval(1.0), wins=False)]
    for tile, times in zip(tiles[1:], others, strict=True):
        speedups = _paired(base, times)
        speedup, losses = _median_interval(speedups), sum(each <= 1 for each in speedups)
        is_sure = bool(bdtr(losses, len(speedups), 0.5) <= _LUCK)  # a sign test
        finalists.append(TileFinalist(tile, speedup, is_sure and speedup.value > 1 + _LEAST_GAIN))
    finalists.sort(key=lambda each: (not each.wins, each.tile != baseline, -each.speedup.value))
    return TileRanking(tuple(finalists), statistics.median(base), len(others))


def speedup_over_default(bench: ShapeBench, rows: int, tile: Tile, rounds: int) -> Interval:
    timers = [bench.timer(rows), bench.timer(rows, tile)]
    return _median_interval(_paired(*_time_in_turn(timers, least=rounds)))


def _median_interval(values: Sequence[float]) -> Interval:
    """Returns the median, between the order statistics that bound it 95% of the time or more.

    This assumes no distribution: a neighbour's burst makes a sample many times too long.
    """
    ordered, median = sorted(values), statistics.median(values)
    rank = int((bdtr(range(len(values)), len(values), 0.5) <= 0.025).sum())
    return Interval(median, ordered[rank - 1], ordered[-rank]) if rank else Interval(median)


def _search(
    bench: ShapeBench,
    rows: int,
    grid: TileGrid,
    baseline_timer: Timer,
    deadline: float,
    seed: int,
    compiled: CompiledTiles | None,
) -> dict[TileKey, float]:
    """Returns each usable tile that was tried, with its time divided by the baseline's."""

    def ratio(key: TileKey) -> float:
        if (compiled and compiled.problem(rows, key)) or not tile_is_usable(bench, rows, dict(key)):
            return _INFEASIBLE
        base, times = _time_in_turn([baseline_timer, bench.timer(rows, dict(key))])
        return statistics.median(_paired(times, base))

    space: dict[str, BaseDistribution] = {
        name: IntDistribution(0, len(values) - 1) for name, values in grid.values.items()
    }
    study = _new_study(seed)
    for tile in (grid.baseline, *grid.neighbours(grid.baseline)):  # a short study gains most from these
        study.enqueue_trial(grid.indices(tile))
    seen, last_gain = {grid.baseline: 1.0}, 1
    for _ in range(2 * _MOST_TRIALS):  # TPE repeats points
        if len(seen) >= min(_MOST_TRIALS, grid.size, last_gain + _PATIENCE) or time.monotonic() > deadline:
            break
        trial = study.ask(space)
        wanted = grid.at(trial.params)
        # A compile takes as long as timing many tiles, so one that is ready stands in for one that is not.
        key = (
            compiled.nearest(rows, grid, wanted, seen, deadline)
            if compiled and wanted not in seen
            else wanted
        )
        if key is None:
            break
        if key not in seen:
            best, seen[key] = min(seen.values()), ratio(key)
            if seen[key] < best * (1 - _LEAST_GAIN):
                last_gain = len(seen)
        if key == wanted:
            study.tell(trial, seen[key])
        else:
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
            study.add_trial(
                optuna.create_trial(params=grid.indices(key), distributions=space, value=seen[key])
            )
    return {key: each for key, each in seen.items() if each < _INFEASIBLE and key != grid.baseline}


def _new_study(seed: int) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(direction="minimize", sampler=optuna.samplers.TPESampler(seed=seed))
    finally:
        optuna.logging.set_verbosity(verbosity)


def _time_in_turn(
    timers: Sequence[Timer],
    deadline: float = -math.inf,
    least: int = _TRIAL_ROUNDS,
    most: int = _MOST_FINAL_ROUNDS,
) -> list[list[float]]:
    """Returns each timer's samples from `least` rounds, and from any more that end before the deadline."""

    def sample(timer: Timer, _round: int) -> float:
        return timer()

    timers[0]()  # wakes the device
    runs = {index: partial(sample, timer) for index, timer in enumerate(timers)}
    samples = alternate(runs, most, deadline=deadline, least=least, clock=time.monotonic)
    return list(samples.values())


def _paired(times: Sequence[float], base: Sequence[float]) -> list[float]:
    return [own / other for own, other in zip(times, base, strict=True)]
