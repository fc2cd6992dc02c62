"""The runs of a workload's traffic that `bench` and `verify` serve."""

from collections.abc import Sequence
from dataclasses import dataclass

from ssd_tune.measure import Load
from ssd_tune.measure.prompts import Prompts
from ssd_tune.measure.traffic import Arrivals
from ssd_tune.results.evidence import Evidence
from ssd_tune.results.service import Latency

_AT_A_RATE = 4  # requests that count as one run of a closed loop
_LONGEST_SECONDS = 120  # within which a run's requests arrive


@dataclass(frozen=True)
class ServedTraffic:
    prompts: Prompts
    loads: Sequence[Arrivals]

    def count(self, arrivals: Arrivals, runs: int) -> int:
        """Returns how many requests give so many batches, after a closed loop's first.

        Sparse traffic gets fewer, so that a run ends.
        """
        if arrivals.concurrency:
            return arrivals.concurrency * (runs + (arrivals.concurrency > 1))
        times = self.prompts.traffic_at(arrivals).times(arrivals, _AT_A_RATE * runs)
        return sum(each <= _LONGEST_SECONDS for each in times)

    def load(self, arrivals: Arrivals, count: int, first: int = 0, lap: int = 0) -> Load:
        traffic = self.prompts.traffic_at(arrivals)
        return traffic.load(arrivals, count, first + lap * len(traffic.requests))

    @property
    def longest(self) -> int:
        return max((self.prompts.traffic_at(each).longest for each in self.loads), default=0)


def percentile_of(evidence: Evidence | None, limits: Sequence[Latency]) -> float:
    """Returns the percentile that the search was asked for."""
    winner = evidence.contender("winner") if evidence else None
    served = (load.service.percentile for load in (winner.loads if winner else ()) if load.service)
    return limits[0].percentile if limits else next(served, 99.0)
