"""Runs a workload's traffic in the simulator, and gives back what an engine would: a `Sample`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ssd_tune.measure import RequestTiming, Sample
from ssd_tune.measure.traffic import BLOCK_TOKENS, Arrivals, Traffic
from ssd_tune.simulation import Request, Server, page_keys, simulate

_LONG_BEFORE = -1e6  # seconds


@dataclass(frozen=True)
class SimulatedLoad:
    """Requests for the simulator."""

    requests: Sequence[Request]
    cached: Sequence[Request]
    """Those that fill the prefix cache first."""

    @classmethod
    def of_traffic(cls, traffic: Traffic, answers: Sequence[int], page_size: int) -> "SimulatedLoad":
        """Returns the first requests, one for each of `answers`, which has their lengths."""
        requests, common = [], {}
        for number, answer in enumerate(answers):
            own, lap = traffic.request(number), number // len(traffic.requests)
            if traffic.filled:  # its text would only be made to be hashed
                starts = range(0, own.prompt_tokens - page_size + 1, page_size) if own.blocks else ()
                keys: Sequence[object] = [(lap, own.blocks[each // BLOCK_TOKENS]) for each in starts]
            else:
                keys = page_keys(traffic.prompt(number), page_size)
            requests.append(Request(own.prompt_tokens, answer, prefix=keys))
            if pages := own.common // page_size:
                common[keys[pages - 1]] = Request(own.common, 2, prefix=keys[:pages])
        return cls(requests, list(common.values()))

    def arriving(self, traffic: Traffic, arrivals: Arrivals) -> "SimulatedLoad":
        times = traffic.times(arrivals, len(self.requests)) or [0.0] * len(self.requests)
        pairs = zip(self.requests, times, strict=True)
        return replace(self, requests=[each._replace(arrival=time) for each, time in pairs])

    def first(self, clients: int | None) -> list[Request]:
        """Returns what runs before `requests`. It takes all of a closed loop, so none starts early."""
        idle = [Request(1, 2)] * ((clients or 0) - len(self.cached)) if self.cached else []
        return [each._replace(arrival=_LONG_BEFORE) for each in (*self.cached, *idle)]

    def run(self, server: Server, clients: int | None = None) -> Sample:
        first = self.first(clients)
        served = simulate(server, [*first, *self.requests], clients).requests[len(first) :]
        timings = (
            RequestTiming(s.tokens, s.ttft, s.end - s.first_token, s.cached_tokens > 0) for s in served
        )
        seconds = max(each.end for each in served) - min(each.arrival for each in served)
        return Sample(clients or len(served), tuple(timings), seconds, 0, 0.0, open_loop=clients is None)
