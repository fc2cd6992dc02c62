"""Reports in one line what the search is doing, with the best result so far."""

from collections.abc import Callable
from statistics import fmean

from ssd_tune.search.budget import Budget
from ssd_tune.search.candidates import Candidate

Update = Callable[[str, float | None], None]


class Progress:
    def __init__(self, budget: Budget, update: Update | None = None) -> None:
        self._budget, self._update = budget, update
        self._doing, self._trials = "", 0
        self._speeds: dict[Candidate, list[float]] = {}

    def say(self, doing: str) -> None:
        self._doing = doing
        if self._update:
            self._update(doing + self._best(), min(1.0, self._budget.elapsed / self._budget.seconds))

    def add_trial(self, candidate: Candidate, speed: float) -> None:
        self._trials += 1
        self._speeds.setdefault(candidate, []).append(speed)
        self.say(self._doing)

    def _best(self) -> str:
        """Describes the fastest candidate at the lowest concurrency."""
        lowest = min((candidate.concurrency for candidate in self._speeds), default=0)
        means = {c: fmean(v) for c, v in self._speeds.items() if c.concurrency == lowest and all(v)}
        if not means:
            return ""
        best = max(means, key=means.__getitem__)
        return f" | trial {self._trials}, best {means[best]:.1f} tok/s: {best.label}"
