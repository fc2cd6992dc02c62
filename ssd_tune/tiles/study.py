"""One Optuna study: the tiles of one shape at one row count."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import optuna
from optuna.distributions import BaseDistribution, IntDistribution

from ssd_kernels.errors import InvalidTile
from ssd_kernels.profiling import ShapeBench
from ssd_kernels.tiles import Tile
from ssd_tune.measure import alternate
from ssd_tune.tiles.space import Choices

log = logging.getLogger(__name__)

Timer = Callable[[], float]

_MOST_TRIALS = 48
_SEARCH_SHARE = 0.65  # of a study's time; timing the finalists takes the rest
_FINALISTS = 3
_TRIAL_ROUNDS, _FEWEST_FINAL_ROUNDS, _MOST_FINAL_ROUNDS = 3, 7, 25
_LEAST_GAIN = 0.015
_INFEASIBLE = 100.0  # a time ratio, as TPE learns nothing from a failed trial


@dataclass(frozen=True)
class TileFinalist:
    tile: Tile
    seconds: float
    wins: bool
    """Whether it beat the baseline by a margin, and in at least three rounds of four."""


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
    tiles = [dict(key) for key in sorted(ratios, key=ratios.__getitem__)[:_FINALISTS]]
    timers = [baseline_timer, *(bench.timer(rows, tile) for tile in tiles)]
    base, *others = _time_in_turn(timers, _FEWEST_FINAL_ROUNDS if tiles else _TRIAL_ROUNDS, start + seconds)
    baseline_seconds = statistics.median(base)
    finalists = [TileFinalist(baseline, baseline_seconds, wins=False)]
    for tile, times in zip(tiles, others, strict=True):
        paired = _paired(times, base)
        _, median, upper_quartile = statistics.quantiles(paired, n=4)
        wins = median < 1 - _LEAST_GAIN and upper_quartile < 1
        finalists.append(TileFinalist(tile, baseline_seconds * median, wins))
    finalists.sort(key=lambda each: (not each.wins, each.tile != baseline, each.seconds))
    return TileRanking(tuple(finalists), baseline_seconds, len(ratios))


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
    study.enqueue_trial({name: each.index(baseline[name]) for name, each in values.items()})
    baseline_key = tuple((name, baseline[name]) for name in values)
    seen = {baseline_key: 1.0}
    most_tiles = min(_MOST_TRIALS, math.prod(map(len, values.values())))
    for _ in range(2 * _MOST_TRIALS):  # TPE repeats points
        if len(seen) >= most_tiles or time.monotonic() > deadline:
            break
        trial = study.ask(space)
        key = tuple((name, each[trial.params[name]]) for name, each in values.items())
        if key not in seen:
            seen[key] = _INFEASIBLE
            if tile_is_usable(bench, rows, dict(key)):
                base, times = _time_in_turn([baseline_timer, bench.timer(rows, dict(key))], _TRIAL_ROUNDS)
                seen[key] = statistics.median(_paired(times, base))
        study.tell(trial, seen[key])
    return {key: ratio for key, ratio in seen.items() if ratio < _INFEASIBLE and key != baseline_key}


def _new_study(seed: int) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(direction="minimize", sampler=optuna.samplers.TPESampler(seed=seed))
    finally:
        optuna.logging.set_verbosity(verbosity)


def _time_in_turn(timers: Sequence[Timer], least: int, deadline: float = -math.inf) -> list[list[float]]:
    """Returns each timer's samples from `least` rounds, and from any more that end before the deadline."""

    def sample(timer: Timer, round_number: int) -> float:
        return timer()

    timers[0]()  # wakes the device
    runs = {index: partial(sample, timer) for index, timer in enumerate(timers)}
    samples = alternate(runs, _MOST_FINAL_ROUNDS, deadline=deadline, least=least, clock=time.monotonic)
    return list(samples.values())


def _paired(times: Sequence[float], base: Sequence[float]) -> list[float]:
    return [own / other for own, other in zip(times, base, strict=True)]
