"""Reports in one line what the search is doing, with the best result so far."""

from collections.abc import Callable

from ssd_tune.search.budget import Budget
from ssd_tune.search.candidates import Candidate

Update = Callable[[str, float | None], None]


class Progress:
    def __init__(self, budget: Budget, update: Update | None = None) -> None:
        self._budget, self._update = budget, update
        self._doing, self._leader = "", ""

    def say(self, doing: str) -> None:
        self._doing = doing
        if self._update:
            self._update(doing + self._leader, min(1.0, self._budget.elapsed / self._budget.seconds))

    def lead(self, candidate: Candidate, speed: float) -> None:
        """Shows the best of the timed candidates, at the lowest concurrency."""
        self._leader = f" | best {speed:.1f} tok/s: {candidate.label}"
        self.say(self._doing)
