"""One line on what the search is doing, with the best result so far."""

from collections.abc import Callable

from ssd_tune.search.budget import Budget
from ssd_tune.search.site import Setup


class Progress:
    def __init__(self, budget: Budget, update: Callable[[str, float | None], None] | None) -> None:
        self._budget, self._update = budget, update
        self._doing, self._trials = "", 0
        self._speeds: dict[Setup, list[float]] = {}

    def say(self, doing: str) -> None:
        self._doing = doing
        if self._update:
            self._update(doing + self._best(), min(1.0, self._budget.elapsed / self._budget.seconds))

    def saw(self, setup: Setup, speed: float) -> None:
        self._trials += 1
        self._speeds.setdefault(setup, []).append(speed)
        self.say(self._doing)

    def _best(self) -> str:
        """At the lowest concurrency."""
        lowest = min((setup.concurrency for setup in self._speeds), default=0)
        means = {s: sum(v) / len(v) for s, v in self._speeds.items() if s.concurrency == lowest and all(v)}
        if not means:
            return ""
        best = max(means, key=means.__getitem__)
        where = best.site.name if best.strategy.lookahead else best.site.placement_for({"ar"})
        return f" | trial {self._trials}, best {means[best]:.1f} tok/s: {best.strategy.label} on {where}"
