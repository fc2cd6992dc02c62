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
from ssd_tune.search.candidates import Candidate
from ssd_tune.search.passes.predict import Predictor
from ssd_tune.search.study.history import TrialResult


@dataclass
class Yardstick:
    predictor: Predictor
    prompts: Prompts
    run: Callable[[Candidate, Load], Sample]
    seen: list[TrialResult] = field(default_factory=list)
    disturbed: int = 0

    def time(self, candidate: Candidate, passes: int) -> TrialResult:
        """About this many passes of the target."""
        tokens = 1 + math.ceil(passes * self.predictor.tokens_per_round(candidate))
        sample = self.run(candidate, self.prompts.for_trial(candidate.concurrency, tokens))
        self.disturbed += sample.disturbance is not None
        self.seen.append(TrialResult.of(candidate).timed(sample))
        self.predictor = self.predictor.with_trials(candidate.deployment, self.seen)
        return self.seen[-1]

    def speed(self, candidate: Candidate, result: TrialResult) -> float:
        """`result` may be of another candidate that does the same work in a round."""
        return self.predictor.trial_speed(candidate.deployment, replace(result, strategy=candidate.strategy))

    def side_by_side(
        self, candidates: Sequence[Candidate], rounds: int, passes: int
    ) -> dict[Candidate, list[float]]:
        """Tokens per second in each round of an alternation."""
        timed = {(each.deployment, each.work): each for each in candidates}
        runs = {
            key: partial(lambda candidate, _: self.time(candidate, passes), each)
            for key, each in timed.items()
        }
        found = alternate(runs, rounds)
        return {
            candidate: [self.speed(candidate, each) for each in found[candidate.deployment, candidate.work]]
            for candidate in candidates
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
