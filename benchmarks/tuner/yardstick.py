"""One measure for every config: seconds per round, timed, with tokens per round from a long trace.

A short run's own tokens per second would mostly show its luck in acceptance.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

from ssd_tune.measure import Interval, Load, Sample, alternate
from ssd_tune.measure.prompts import Prompts
from ssd_tune.measure.statistics import interval_around
from ssd_tune.search.observation import Observation
from ssd_tune.search.predictor import Predictor
from ssd_tune.search.site import Setup


@dataclass
class Yardstick:
    predictor: Predictor
    prompts: Prompts
    run: Callable[[Setup, Load], Sample]
    seen: list[Observation] = field(default_factory=list)
    disturbed: int = 0

    def time(self, setup: Setup, passes: int) -> Observation:
        """About this many passes of the target."""
        tokens = 1 + math.ceil(passes * self.predictor.pace(setup))
        sample = self.run(setup, self.prompts.for_trial(setup.concurrency, tokens))
        self.disturbed += sample.disturbance is not None
        self.seen.append(Observation.of(setup).timed(sample))
        self.predictor.learn(setup.site, self.seen)
        return self.seen[-1]

    def speed(self, setup: Setup, observation: Observation) -> float:
        """`observation` may be of another setup that does the same work in a round."""
        return self.predictor.measured(setup.site, replace(observation, strategy=setup.strategy))

    def side_by_side(self, setups: Sequence[Setup], rounds: int, passes: int) -> dict[Setup, list[float]]:
        """Tokens per second in each round of an alternation."""
        timed = {(each.site, each.work): each for each in setups}
        runs = {key: partial(lambda setup, _: self.time(setup, passes), each) for key, each in timed.items()}
        found = alternate(runs, rounds)
        return {
            setup: [self.speed(setup, each) for each in found[setup.site, setup.work]] for setup in setups
        }

    def note(self) -> str:
        tokens = min(replayer.tokens for replayer in self.predictor.traces.values())
        return (
            f"Speeds are timed seconds per round with tokens per round from a trace of {tokens} held-out "
            f"tokens. Other processes disturbed {self.disturbed} of {len(self.seen)} timed runs."
        )


def average(values: Sequence[float]) -> Interval:
    logs = [math.log(each) for each in values]
    return interval_around(math.exp(fmean(logs)), logs)


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> Interval:
    return average([first / second for first, second in zip(ours, theirs, strict=True)])
