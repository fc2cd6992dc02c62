"""Shares the search's time among its passes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

TILES, TRACE, CONFIRM = 0.11, 0.15, 0.39
"""Shares of the budget: the most for tiles and the trace, and the least for confirm. Trials get the rest."""
_FREEZE_SECONDS = 3.0


class Budget:
    def __init__(self, seconds: float, clock: Callable[[], float], spent: float = 0.0) -> None:
        self.seconds = seconds
        self.by_pass: dict[str, float] = defaultdict(float)
        self._clock = clock
        self._start = clock() - spent
        self.end = self._start + seconds - min(_FREEZE_SECONDS, seconds / 10)
        """When measuring must be over."""

    @property
    def elapsed(self) -> float:
        return self._clock() - self._start

    @property
    def left(self) -> float:
        return self.end - self._clock()

    @property
    def left_for_trials(self) -> float:
        return self.left - CONFIRM * self.seconds

    def shorten(self, seconds: float) -> None:
        """Moves the deadline `seconds` earlier, so that later passes do not spend what a cache saved."""
        self.end -= seconds

    @contextmanager
    def spending(self, name: str) -> Iterator[None]:
        start = self._clock()
        try:
            yield
        finally:
            self.by_pass[name] += self._clock() - start
