"""Tunes one shape at each row count. Deterministic numerics need one order of summation for all counts."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ssd_kernels.profiling import ShapeBench
from ssd_kernels.tiles import Tile
from ssd_tune.tiles.space import Choices
from ssd_tune.tiles.study import TileRanking, run_study, tile_is_usable

_FEWEST_SAMPLES = 40  # a study with time for fewer could not compare its finalists


@dataclass(frozen=True)
class TileChoice:
    tile: Tile
    runner_up: Tile
    default_seconds: float
    tuned_seconds: float
    trials: int


class ShapeTuner:
    def __init__(
        self, bench: ShapeBench, choices: Choices, known: Mapping[int, TileChoice], seed: int
    ) -> None:
        self._bench, self._choices, self._seed = bench, choices, seed
        backend = bench.backend
        self._order_names = backend.order_parameters(bench.shape) if backend.numerics.deterministic else ()
        self.findings = dict(known)
        """By row count. Each is added as soon as it is found."""

    def tune(self, row_counts: Sequence[int], deadline: float) -> None:
        """Studies each row count not yet known, smallest first, for an equal share of the time left."""
        missing = sorted(set(row_counts) - set(self.findings))
        for done, rows in enumerate(missing):
            if time.monotonic() >= deadline:
                return
            order = next((self._order_of(found.tile) for found in self.findings.values()), {})
            baseline = self._default(rows, order)
            if not tile_is_usable(self._bench, rows, baseline):
                continue
            sample = _duration_of_sample(self._bench, rows, baseline)
            seconds = (deadline - time.monotonic()) / (len(missing) - done)
            if seconds < _FEWEST_SAMPLES * sample:
                continue
            choices = {**self._choices, **{name: [value] for name, value in order.items()}}
            ranking = run_study(self._bench, rows, choices, baseline, seconds, self._seed)
            self.findings[rows] = self._conclude(rows, ranking, baseline, [n for n in missing if n != rows])

    def _conclude(
        self, rows: int, ranking: TileRanking, baseline: Tile, other_counts: Sequence[int]
    ) -> TileChoice:
        for best in ranking.finalists:  # the baseline is among them, so this always breaks
            order, ratio = self._order_of(best.tile), best.seconds / ranking.baseline_seconds
            if order == self._order_of(baseline) or self._order_is_faster(order, ratio, other_counts):
                break
        others = [each for each in ranking.finalists if each is not best]
        alike = [each for each in others if self._order_of(each.tile) == order]
        runner_up = min(alike, key=lambda each: each.seconds, default=best)
        is_default = baseline == self._default(rows, {})
        default_seconds = ranking.baseline_seconds if is_default else self._bench.seconds(rows)
        return TileChoice(best.tile, runner_up.tile, default_seconds, best.seconds, ranking.trials)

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

    def _order_of(self, tile: Tile) -> Tile:
        return {name: tile[name] for name in self._order_names}


def _duration_of_sample(bench: ShapeBench, rows: int, tile: Tile) -> float:
    timer, start = bench.timer(rows, tile), time.monotonic()
    timer()
    return time.monotonic() - start
