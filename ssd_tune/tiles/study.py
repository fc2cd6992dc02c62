"""One Optuna study: the tiles of one shape at one row count."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from scipy.special import bdtr

from ssd_kernels.errors import InvalidTile
from ssd_kernels.profiling import ShapeBench
from ssd_kernels.tiles import Tile
from ssd_tune.measure import Interval, alternate
from ssd_tune.tiles.space import Choices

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
    bench: ShapeBench, rows: int, choices: Choices, baseline: Tile, seconds: float, seed: int
) -> TileRanking:
    start, baseline_timer = time.monotonic(), bench.timer(rows, baseline)
    ratios = _search(bench, rows, choices, baseline, baseline_timer, start + _SEARCH_SHARE * seconds, seed)
    faster = [key for key in sorted(ratios, key=ratios.__getitem__) if ratios[key] < 1 - _LEAST_GAIN]
    tiles = [dict(key) for key in faster[:_FINALISTS]]
    timers = [baseline_timer, *(bench.timer(rows, tile) for tile in tiles)]
    # The trials' own samples chose the finalists, so only new ones can judge them.
    base, *others = _time_in_turn(timers, start + seconds if tiles else -math.inf)
    finalists = [TileFinalist(baseline, Interval(1.0), wins=False)]
    for tile, times in zip(tiles, others, strict=True):
        speedups = _paired(base, times)
        speedup, losses = _median_interval(speedups), sum(each <= 1 for each in speedups)
        is_sure = bool(bdtr(losses, len(speedups), 0.5) <= _LUCK)  # a sign test
        finalists.append(TileFinalist(tile, speedup, is_sure and speedup.value > 1 + _LEAST_GAIN))
    finalists.sort(key=lambda each: (not each.wins, each.tile != baseline, -each.speedup.value))
    return TileRanking(tuple(finalists), statistics.median(base), len(ratios))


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
    choices: Choices,
    baseline: Tile,
    baseline_timer: Timer,
    deadline: float,
    seed: int,
) -> dict[tuple[tuple[str, int], ...], float]:
    """Returns each usable tile that TPE tried, with its time divided by the baseline's."""
    values = {name: sorted({*choices[name], baseline[name]}) for name in choices}
    # A parameter's values are ordered, so TPE searches their indices.
    space: dict[str, BaseDistribution] = {name: IntDistribution(0, len(values[name]) - 1) for name in values}
    study = _new_study(seed)
    centre = {name: each.index(baseline[name]) for name, each in values.items()}
    study.enqueue_trial(centre)
    for name, step in product(values, (-1, 1)):  # a short study gains more from neighbours than from chance
        if 0 <= centre[name] + step < len(values[name]):
            study.enqueue_trial({**centre, name: centre[name] + step})
    baseline_key = tuple((name, baseline[name]) for name in values)
    seen, last_gain = {baseline_key: 1.0}, 1
    most_tiles = min(_MOST_TRIALS, math.prod(map(len, values.values())))
    for _ in range(2 * _MOST_TRIALS):  # TPE repeats points
        if len(seen) >= min(most_tiles, last_gain + _PATIENCE) or time.monotonic() > deadline:
            break
        trial = study.ask(space)
        key = tuple((name, each[trial.params[name]]) for name, each in values.items())
        if key not in seen:
            best, seen[key] = min(seen.values()), _INFEASIBLE
            if tile_is_usable(bench, rows, dict(key)):
                base, times = _time_in_turn([baseline_timer, bench.timer(rows, dict(key))])
                seen[key] = statistics.median(_paired(times, base))
            if seen[key] < best * (1 - _LEAST_GAIN):
                last_gain = len(seen)
        study.tell(trial, seen[key])
    return {key: ratio for key, ratio in seen.items() if ratio < _INFEASIBLE and key != baseline_key}


def _new_study(seed: int) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(direction="minimize", sampler=optuna.samplers.TPESampler(seed=seed))
    finally:
        optuna.logging.set_verbosity(verbosity)


def _time_in_turn(
    timers: Sequence[Timer], deadline: float = -math.inf, least: int = _TRIAL_ROUNDS
) -> list[list[float]]:
    """Returns each timer's samples from `least` rounds, and from any more that end before the deadline."""

    def sample(timer: Timer, round_number: int) -> float:
        return timer()

    timers[0]()  # wakes the device
    runs = {index: partial(sample, timer) for index, timer in enumerate(timers)}
    samples = alternate(runs, _MOST_FINAL_ROUNDS, deadline=deadline, least=least, clock=time.monotonic)
    return list(samples.values())


def _paired(times: Sequence[float], base: Sequence[float]) -> list[float]:
    return [own / other for own, other in zip(times, base, strict=True)]
