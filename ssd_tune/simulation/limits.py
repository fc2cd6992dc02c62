"""Limits on latency, and the highest rate at which they hold."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ssd_tune.simulation.model import Server
from ssd_tune.simulation.results import Run
from ssd_tune.simulation.simulator import simulate
from ssd_tune.simulation.traffic import Request, at_rate

_LOWEST_LOAD = 1 / 256  # of a saturated server's rate


@dataclass(frozen=True)
class Limits:
    """Seconds. None is no limit."""

    ttft: float | None = None
    tpot: float | None = None
    percentile: float = 99

    def hold(self, run: Run) -> bool:
        """Tells whether each limit holds at the percentile."""
        return self._allow(run.ttft(self.percentile), run.tpot(self.percentile))

    def goodput(self, run: Run) -> float:
        """Returns the requests a second that meet every limit."""
        return sum(self._allow(each.ttft, each.tpot or 0.0) for each in run.requests) / run.seconds

    def _allow(self, ttft: float, tpot: float) -> bool:
        return (self.ttft is None or ttft <= self.ttft) and (self.tpot is None or tpot <= self.tpot)


def highest_rate(
    server: Server, requests: Sequence[Request], limits: Limits, precision: float = 0.02
) -> float:
    """Returns the most requests a second at which the limits hold, or 0 if they fail on a near idle server.

    The requests keep their pattern of arrival, stretched to each rate. The result is never above the rate of
    a server whose queue is always full: there the queue would grow without end, which a short trace hides.
    """

    def holds(rate: float) -> bool:
        return limits.hold(simulate(server, at_rate(requests, rate)))

    saturated = simulate(server, [each._replace(arrival=0.0) for each in requests]).requests_per_second
    low = high = saturated
    while not holds(low):
        low, high = low / 2, low
        if low < saturated * _LOWEST_LOAD:
            return 0.0
    return bisect_rate(holds, low, high, precision)


def bisect_rate(holds: Callable[[float], bool], low: float, high: float, precision: float) -> float:
    """Returns the highest rate that holds, between `low`, which does, and `high`."""
    while high > low * (1 + precision):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
