"""Shares the search's time among its passes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

TILES, TRACE, CONFIRM = 0.08, 0.42, 0.55
"""The most for tiles; what the trace's answers are sized for; and confirm's share of all but loading."""
_FREEZE_SECONDS = 3.0
_OVERRUN = 0.02


def for_requests(is_simulated: bool) -> float:
    """Returns the share that is kept for whole requests at the end, and for simulating them."""
    return 0.35 if is_simulated else 0.08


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
    def left_with_overrun(self) -> float:
        """The time left, with a small overrun that only the winner's last checks may use."""
        return self.left + _OVERRUN * self.seconds

    def left_before_requests(self, is_simulated: bool) -> float:
        return self.left - for_requests(is_simulated) * self.seconds

    @property
    def left_for_trials(self) -> float:
        return self.left - CONFIRM * (self.seconds - self.by_pass["load"])

    @contextmanager
    def keeping(self, seconds: float) -> Iterator[None]:
        """Keeps this time from the passes inside the block."""
        self.end -= seconds
        try:
            yield
        finally:
            self.end += seconds

    @contextmanager
    def spending(self, name: str) -> Iterator[None]:
        start = self._clock()
        try:
            yield
        finally:
            self.by_pass[name] += self._clock() - start
