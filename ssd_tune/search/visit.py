"""The trials on one loaded site at one concurrency: starters, proposals, then a run-off."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from statistics import fmean

from ssd_runtime.policy import Strategy
from ssd_tune.measure import alternate
from ssd_tune.search.proposers import Guided
from ssd_tune.search.site import Setup, Site
from ssd_tune.search.space import SearchSpace, TileSet
from ssd_tune.search.trials import Trials

_TRIALS_IN_A_VISIT, _MOST_TRIALS, _MOST_FAILURES = 28, 60, 4
_RUNNERS, _RUN_OFF_ROUNDS, _RUN_OFF_SHARE = 5, 4, 0.5
_TILE_GAIN = 1.03
"""Other tiles must beat the tile pass's own choice by this much, which one run-off can tell from noise."""


@dataclass(frozen=True)
class Visit:
    trials: Trials
    site: Site
    level: int
    space: SearchSpace
    seed: int = 0
    hints: Sequence[Strategy] = ()
    other_tiles: Sequence[TileSet] = ()
    """The sets that differ from the leading one on this site."""

    def run(self, seconds: float) -> dict[Setup, float]:
        """Tokens per second of each setup that was timed, best first."""
        trials, now = self.trials, self.trials.rig.now
        deadline, length = now() + seconds, seconds / _TRIALS_IN_A_VISIT
        guided = Guided(trials, self.site, self.level, self.space, self.seed, self.hints)
        failures = 0  # in a row
        for count in range(_MOST_TRIALS):
            if failures >= _MOST_FAILURES or trials.cannot_load(self.site):
                break
            # The starters were chosen before anything was known, so one informed trial always follows.
            has_time = count <= len(self.site.modes) or now() < deadline - _RUN_OFF_SHARE * seconds
            setup = guided.starter() or (guided() if has_time else None)
            if setup is None:
                break
            failures = 0 if trials.run(setup, length) else failures + 1
        ranked = self.ranking()
        ahead = self._run_off(ranked, length, deadline)
        # The others were timed earlier, perhaps on a faster machine: they keep their distance to the runners.
        shifts = [speed / ranked[each] for each, speed in ahead.items() if speed and each in ranked]
        rest = {each: speed * min(shifts, default=1) for each, speed in ranked.items() if each not in ahead}
        return {each: speed for each, speed in (ahead | rest).items() if not trials.has_failed(each)}

    def ranking(self) -> dict[Setup, float]:
        """Each measurement is pulled toward the model, which has averaged the noise of all of them."""
        speeds = self.trials.speeds(self.site, self.level)
        predicted = self.trials.predictor.predict(list(speeds))
        blend = {each: math.sqrt(speeds[each] * guess) for each, guess in zip(speeds, predicted, strict=True)}
        return _best_first(blend)

    def _run_off(self, ranked: dict[Setup, float], length: float, deadline: float) -> dict[Setup, float]:
        """The leaders again, in alternation: their first trials may have met a faster or slower machine."""
        trials, first_tiles = self.trials, self.space.tiles[0]
        on_first = [replace(each, tiles=first_tiles) for each in ranked]
        distinct = {each.work: each for each in reversed(on_first)}
        runners = [each for each in dict.fromkeys(on_first) if distinct[each.work] == each][:_RUNNERS]
        if runners and self.level == trials.prompts.concurrency[0]:
            runners += [replace(runners[0], tiles=tiles) for tiles in self.other_tiles]
        affordable = int((deadline - trials.rig.now()) / (2 * self._trial_seconds(length)))
        runners = [each for each in runners if not trials.has_failed(each)][: max(0, affordable)]
        if len(runners) < 2 or trials.cannot_load(self.site):
            return {each: speed for each, speed in ranked.items() if each.tiles == first_tiles}

        def run(setup: Setup, _: int) -> float:
            return 0.0 if trials.has_failed(setup) else trials.run(setup, length)

        runs = {each: partial(run, each) for each in runners}
        speeds = alternate(runs, _RUN_OFF_ROUNDS, deadline=deadline, clock=trials.rig.now)
        return _best_first(
            {each: fmean(speeds[each]) / (1 if each.tiles == first_tiles else _TILE_GAIN) for each in runners}
        )

    def _trial_seconds(self, length: float) -> float:
        """What a trial has been taking, with its reconfiguring and bookkeeping."""
        ends = [each.seconds for each in self.trials.on(self.site, self.level)][-4:]
        gaps = [later - earlier for earlier, later in pairwise(ends)]
        return max(min((gap for gap in gaps if gap > 0), default=length), 1e-3)


def _best_first(speeds: dict[Setup, float]) -> dict[Setup, float]:
    return dict(sorted(speeds.items(), key=lambda item: -item[1]))
