"""Tunes one shape at each row count. Deterministic numerics need one order of summation for all counts."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ssd_kernels.profiling import Roofline, ShapeBench
from ssd_kernels.tiles import Tile
from ssd_runtime.models.tiling import held_parameters
from ssd_tune.measure import Interval
from ssd_tune.tiles.compiled_tiles import CompiledTiles
from ssd_tune.tiles.space import Choices, TileGrid
from ssd_tune.tiles.study import TileRanking, run_study, speedup_over_default, tile_is_usable

_FEWEST_TILES, _FEWEST_SAMPLES = 12, 240  # enough samples to try those and then to judge the finalists
_ROOFLINE_SHARE = 0.92  # a tile that reaches this share of the roofline gets no study
_FIRST_SAMPLES, _DEFAULT_ROUNDS = 5, 9


@dataclass(frozen=True)
class TileChoice:
    tile: Tile
    runner_up: Tile
    tuned_seconds: float
    speedup: Interval
    """Over the default tile."""
    trials: int
    """Zero if the default tile was at the roofline."""


@dataclass(frozen=True)
class Survey:
    baseline: Tile
    headroom: float
    """A call's seconds above the roofline, or the margin within which it counts as on it."""
    study_seconds: float
    """The least that a study takes."""
    needs_study: bool


class ShapeTuner:
    def __init__(
        self,
        bench: ShapeBench,
        roofline: Roofline,
        choices: Choices,
        known: Mapping[int, TileChoice],
        seed: int,
        compiled: CompiledTiles | None = None,
    ) -> None:
        self._compiled = compiled
        self._bench, self._roofline, self._choices, self._seed = bench, roofline, choices, seed
        self._order_names = held_parameters(bench.backend, bench.shape)
        self.findings = dict(known)
        """By row count. Each is added as soon as it is found."""

    def tune(self, row_counts: Sequence[int], share_end: float, deadline: float) -> None:
        """Studies each new row count for an equal part of the time. If it is short, the first get it.

        The first study may run past `share_end` to `deadline`, or opening the bench would be wasted.
        """
        missing = [rows for rows in dict.fromkeys(row_counts) if rows not in self.findings]
        for done, rows in enumerate(missing):
            if time.monotonic() >= deadline:
                return
            order = self._order()
            if self._compiled and order:
                self._compiled.plan(missing[done:], self._choices, order)
            survey = self.survey(rows)
            if not survey.needs_study:
                continue
            now = time.monotonic()
            seconds = max((share_end - now) / (len(missing) - done), survey.study_seconds)
            if seconds > deadline - now:
                continue
            deadline, baseline = share_end, survey.baseline
            grid = TileGrid(self._choices, baseline, held=order)
            ranking = run_study(self._bench, rows, grid, seconds, self._seed, self._compiled)
            if self._compiled and not ranking.trials and grid.size > 1:
                continue  # none was compiled in time, and the cache would keep the default as the best
            self.findings[rows] = self._conclude(rows, ranking, baseline, [n for n in missing if n != rows])

    def survey(self, rows: int) -> Survey:
        """Times the baseline, and keeps it as the finding if it is at the roofline."""
        baseline = self._default(rows, self._order())
        if not tile_is_usable(self._bench, rows, baseline):
            return Survey(baseline, 0.0, 0.0, needs_study=False)
        before, timer, start = time.monotonic(), self._bench.timer(rows, baseline), time.monotonic()
        seconds = min(timer() for _ in range(_FIRST_SAMPLES))  # the roofline is a best case too
        sample_seconds = (time.monotonic() - start) / _FIRST_SAMPLES
        # On a GPU each tile's timer is a graph. Attention's has hundreds of calls, and is slow to capture.
        study_seconds = _FEWEST_TILES * (start - before) + _FEWEST_SAMPLES * sample_seconds
        reached = min(self._roofline.seconds(self._bench, rows) / seconds, _ROOFLINE_SHARE)
        if reached == _ROOFLINE_SHARE:
            speedup = self._speedup(rows, baseline, baseline, Interval(1.0))
            self.findings[rows] = TileChoice(baseline, baseline, seconds, speedup, trials=0)
        return Survey(baseline, (1 - reached) * seconds, study_seconds, reached < _ROOFLINE_SHARE)

    def _conclude(
        self, rows: int, ranking: TileRanking, baseline: Tile, other_counts: Sequence[int]
    ) -> TileChoice:
        for best in ranking.finalists:  # the baseline is among them, so this always breaks
            order, ratio = self._order_of(best.tile), 1 / best.speedup.value
            if order == self._order_of(baseline) or self._order_is_faster(order, ratio, other_counts):
                break
        others = [each for each in ranking.finalists if each is not best]
        alike = [each for each in others if self._order_of(each.tile) == order]
        runner_up = max(alike, key=lambda each: each.speedup.value, default=best)
        seconds = ranking.baseline_seconds / best.speedup.value
        speedup = self._speedup(rows, best.tile, baseline, best.speedup)
        return TileChoice(best.tile, runner_up.tile, seconds, speedup, ranking.trials)

    def _speedup(self, rows: int, tile: Tile, baseline: Tile, over_baseline: Interval) -> Interval:
        """Returns the speed-up over the default tile. A baseline may differ from it in its order of sums."""
        if baseline == self._default(rows, {}):
            return over_baseline
        return speedup_over_default(self._bench, rows, tile, _DEFAULT_ROUNDS)

    def _order_is_faster(self, order: Tile, ratio: float, other_counts: Sequence[int]) -> bool:
        """Returns whether a new order of summation runs at every row count and is faster on the whole."""
        for rows in other_counts:
            tile = self._default(rows, order)
            if not tile_is_usable(self._bench, rows, tile):
                return False
            ratio *= self._bench.seconds(rows, tile, samples=3) / self._bench.seconds(rows, samples=3)
        return ratio < 1

    def _default(self, rows: int, order: Tile) -> Tile:
        return {**self._bench.backend.default_tile(self._bench.shape, rows), **order}

    def _order(self) -> Tile:
        return next((self._order_of(found.tile) for found in self.findings.values()), {})

    def _order_of(self, tile: Tile) -> Tile:
        return {name: tile[name] for name in self._order_names}
