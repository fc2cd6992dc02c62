"""Searches the strategies on one loaded deployment at one concurrency, and times the leaders again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from statistics import fmean

from ssd_tune.measure import alternate
from ssd_tune.search.candidates import Candidate, Deployment
from ssd_tune.search.passes.optimize.samplers import ModelGuidedSampler
from ssd_tune.search.passes.optimize.trials import Trials
from ssd_tune.search.space import TileSet

_PLANNED_TRIALS, _MOST_TRIALS, _MOST_FAILURES_IN_A_ROW = 28, 60, 4
_LEADERS, _RETIME_ROUNDS, _RETIME_SHARE = 5, 4, 0.5
_TILE_GAIN = 1.03
"""Other tiles must beat the tile pass's own choice by this much, which a few rounds can tell from noise."""


@dataclass(frozen=True)
class StrategySearch:
    trials: Trials
    deployment: Deployment
    concurrency: int
    other_tiles: Sequence[TileSet] = ()
    """The sets that differ from the space's first one on this deployment."""

    def run(self, seconds: float) -> dict[Candidate, float]:
        """Returns the tokens per second of each candidate that was timed, best first."""
        trials, now = self.trials, self.trials.resources.runner.now
        deadline, length = now() + seconds, seconds / _PLANNED_TRIALS
        sampler, failures = ModelGuidedSampler(trials, self.deployment, self.concurrency), 0
        for count in range(_MOST_TRIALS):
            if failures >= _MOST_FAILURES_IN_A_ROW or trials.history.cannot_load(self.deployment):
                break
            # Each mode's first trial is chosen blind, so one informed trial always follows.
            has_time = count <= len(self.deployment.modes) or now() < deadline - _RETIME_SHARE * seconds
            candidate = sampler.ask_untimed_mode() or (sampler.ask() if has_time else None)
            if candidate is None:
                break
            failures = 0 if trials.run(candidate, length) else failures + 1
        ranked = self.ranked()
        leaders = self._retime_leaders(ranked, length, deadline)
        # The machine may have slowed since the others were timed, so they are scaled as the leaders were.
        shifts = [speed / ranked[each] for each, speed in leaders.items() if speed and each in ranked]
        rest = {each: speed * min(shifts, default=1) for each, speed in ranked.items() if each not in leaders}
        speeds = leaders | rest
        return {each: speeds[each] for each in speeds if not trials.history.has_failed(each)}

    def ranked(self) -> dict[Candidate, float]:
        """Returns the timed speeds, best first, each pulled toward the model, which averages their noise."""
        speeds = self.trials.speeds(self.deployment, self.concurrency)
        predicted = self.trials.predictor.predict(list(speeds))
        return _best_first({each: math.sqrt(speeds[each] * predicted[each]) for each in speeds})

    def _retime_leaders(
        self, ranked: dict[Candidate, float], length: float, deadline: float
    ) -> dict[Candidate, float]:
        """Times the leaders in alternation: their first trials may have met a faster or slower machine."""
        trials, problem, now = self.trials, self.trials.problem, self.trials.resources.runner.now
        first_tiles = problem.space.tiles[0]
        by_work: dict[object, Candidate] = {}
        for candidate in (replace(each, tiles=first_tiles) for each in ranked):
            by_work.setdefault(candidate.work, candidate)
        leaders = list(by_work.values())[:_LEADERS]
        if leaders and self.concurrency == problem.prompts.concurrency[0]:
            leaders += [replace(leaders[0], tiles=tiles) for tiles in self.other_tiles]
        affordable = max(0, int((deadline - now()) / (2 * self._trial_seconds(length))))
        leaders = [each for each in leaders if not trials.history.has_failed(each)][:affordable]
        if len(leaders) < 2 or trials.history.cannot_load(self.deployment):
            return {each: speed for each, speed in ranked.items() if each.tiles == first_tiles}

        def run(candidate: Candidate, _: int) -> float:
            return 0.0 if trials.history.has_failed(candidate) else trials.run(candidate, length)

        runs = {each: partial(run, each) for each in leaders}
        speeds = alternate(runs, _RETIME_ROUNDS, deadline=deadline, clock=now)
        handicaps = {each: 1 if each.tiles == first_tiles else _TILE_GAIN for each in leaders}
        return _best_first({each: fmean(speeds[each]) / handicaps[each] for each in leaders})

    def _trial_seconds(self, length: float) -> float:
        """Returns what the latest trials took, with their reconfiguring and bookkeeping."""
        ends = [each.seconds for each in self.trials.history.on(self.deployment, self.concurrency)][-4:]
        gaps = [later - earlier for earlier, later in pairwise(ends)]
        return max(min((gap for gap in gaps if gap > 0), default=length), 1e-3)


def _best_first(speeds: dict[Candidate, float]) -> dict[Candidate, float]:
    return dict(sorted(speeds.items(), key=lambda item: -item[1]))
