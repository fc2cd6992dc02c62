"""What requests met at one load, on an engine or in the simulator. The figures have vLLM's definitions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ssd_tune.measure import Percentiles, RequestTiming, Sample
from ssd_tune.measure.statistics import percentile
from ssd_tune.measure.traffic import Arrivals

Name = Literal["TTFT", "TPOT"]


@dataclass(frozen=True)
class Latency:
    """A limit, and what was found against it."""

    name: Name
    percentile: float
    limit: float
    """Seconds, like `measured` and `simulated`."""
    measured: float | None
    """At that percentile of the real requests. None if no request was timed."""
    simulated: float | None = None
    clearly_over: bool = False
    """Whether more real requests are over the limit than chance explains."""

    @property
    def label(self) -> str:
        return f"p{self.percentile:g} {self.name}"

    @property
    def value(self) -> float | None:
        """The figure that decides: the simulator's, which has the long tail, unless the engine refutes it."""
        if self.simulated is None:
            return self.measured
        return max(self.simulated, self.measured or 0.0) if self.clearly_over else self.simulated

    @property
    def met(self) -> bool | None:
        """None if only real requests could tell, and there are none."""
        if self.value is not None and self.value > self.limit:
            return False
        return None if self.measured is None else True

    def against(self, samples: Sequence[Sample]) -> "Latency":
        """Returns this limit with what these real requests met."""
        from scipy.special import betaincinv  # slow to import

        if not (seconds := latencies_of(steady(samples), self.name)):
            return replace(self, measured=None, clearly_over=False)
        # Clopper and Pearson's lower bound on the share that is over. A batch stalls as one, so counts once.
        chances = max(1.0, len(seconds) / max(1.0, _in_flight(samples)))
        late = chances * sum(each > self.limit for each in seconds) / len(seconds)
        is_clear = late > 0 and betaincinv(late, chances - late + 1, 0.025) > 1 - self.percentile / 100
        return replace(self, measured=percentile(seconds, self.percentile), clearly_over=bool(is_clear))


@dataclass(frozen=True)
class Service:
    requests: int
    """Those behind the latencies."""
    tokens_per_second: float
    """Of all output, over all the time: that of prompts and of idling too."""
    requests_per_second: float
    request_tokens_per_second: float
    """What one request gets, with its wait for the first token counted."""
    stream_tokens_per_second: float
    """The same after its first token."""
    ttft: Percentiles | None
    tpot: Percentiles | None
    percentile: float
    tail_ttft: float | None
    """Seconds at `percentile`, like `tail_tpot`."""
    tail_tpot: float | None
    goodput: float | None
    """The requests a second that meet every limit. None if there is none, or if no request ended."""

    @classmethod
    def of(cls, samples: Sequence[Sample], limits: Sequence[Latency], share: float) -> "Service | None":
        """Returns None if no request got a token. `share` is the percentile to give."""
        if not (requests := steady(samples)):
            return None
        everything = [request for sample in samples for request in sample.requests]
        seconds, tokens = sum(each.wall_seconds for each in samples), sum(each.tokens for each in requests)
        decoding, rate = sum(r.decode_seconds for r in requests), sum(r.ended for r in everything) / seconds
        firsts, paces = latencies_of(requests, "TTFT"), latencies_of(requests, "TPOT")
        good = sum(all((_latency(r, each.name) or 0) <= each.limit for each in limits) for r in requests)
        return cls(
            len(requests),
            sum(each.tokens for each in everything) / seconds,
            rate,
            tokens / (sum(firsts) + decoding),
            (tokens - len(requests)) / decoding if decoding else 0.0,
            Percentiles.of(firsts),
            Percentiles.of(paces),
            share,
            percentile(firsts, share),
            percentile(paces, share) if paces else None,
            rate * good / len(requests) if limits and rate else None,
        )

    def tail(self, name: Name) -> float | None:
        return self.tail_ttft if name == "TTFT" else self.tail_tpot


@dataclass(frozen=True)
class UnderLoad:
    """A config at one load."""

    arrivals: Arrivals
    measured: Service | None = None
    simulated: Service | None = None
    latencies: tuple[Latency, ...] = ()
    """One for each limit."""
    objective: float | None = None
    """What the objective maximises here, in tokens per second."""

    @classmethod
    def of(
        cls,
        arrivals: Arrivals,
        samples: Sequence[Sample],
        limits: Sequence[Latency],
        share: float,
        simulated: Service | None = None,
    ) -> "UnderLoad":
        latencies = [each.against(samples) for each in limits]
        if simulated:  # a first batch alone cannot refute it
            refutes = bool(_after_first_batch(samples))
            latencies = [
                replace(each, simulated=simulated.tail(each.name), clearly_over=each.clearly_over and refutes)
                for each in latencies
            ]
        return cls(arrivals, Service.of(samples, limits, share), simulated, tuple(latencies))

    @property
    def service(self) -> Service | None:
        """The figures that rest on the most requests."""
        return self.simulated or self.measured


def all_met(latencies: Sequence[Latency]) -> bool | None:
    """Returns None if there are no limits, or if some were not measured and no other is missed."""
    met = {each.met for each in latencies}
    return False if False in met else met == {True} or None


def steady(samples: Sequence[Sample]) -> list[RequestTiming]:
    """Returns the requests that got a token, without a closed loop's first batch if there are others.

    That batch arrives all at once, which it does not in service.
    """
    return _after_first_batch(samples) or [r for sample in samples for r in sample.requests if r.tokens]


def _after_first_batch(samples: Sequence[Sample]) -> list[RequestTiming]:
    later = (s.requests[0 if s.open_loop or s.concurrency == 1 else s.concurrency :] for s in samples)
    return [request for requests in later for request in requests if request.tokens]


def latencies_of(requests: Sequence[RequestTiming], name: Name) -> list[float]:
    return [seconds for each in requests if (seconds := _latency(each, name)) is not None]


def _latency(request: RequestTiming, name: Name) -> float | None:
    return request.first_token_seconds if name == "TTFT" else request.seconds_per_token


def _in_flight(samples: Sequence[Sample]) -> float:
    """Returns the mean number of requests in flight."""
    if not any(each.open_loop for each in samples):
        return max(each.concurrency for each in samples)
    held = sum(r.first_token_seconds + r.decode_seconds for each in samples for r in each.requests)
    return held / sum(each.wall_seconds for each in samples)
