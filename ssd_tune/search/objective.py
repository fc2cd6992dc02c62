"""The `objective` group: what "best" means."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Literal

from ssd_runtime.errors import InputError
from ssd_runtime.validation import check_number
from ssd_tune.measure import Sample
from ssd_tune.measure.traffic import Arrivals
from ssd_tune.results.service import Latency, Service
from ssd_tune.simulation import Limits


@dataclass(frozen=True)
class Metrics:
    """One candidate's speed, and the least that its latencies can be. They steer the trials."""

    tokens_per_second: float
    """All streams together, decode only."""
    prefill_seconds_per_token: float
    """The time spent on prompts, for each token of output."""
    ttft: float
    """Seconds, at the objective's percentile, like `tpot`."""
    tpot: float
    devices: int


@dataclass(frozen=True)
class Score:
    speed: float
    excess: float = 0.0
    """By what share the worst limit is missed; 0 if all hold."""

    @property
    def rank(self) -> tuple[float, float]:
        """A sort key, higher for better. No speed makes up for a missed limit."""
        return -self.excess, self.speed

    @classmethod
    def over(cls, scores: Sequence["Score"]) -> "Score":
        """Combines the scores at several concurrencies. Each counts alike, and limits must hold at all."""
        speed = geometric_mean([max(score.speed, 1e-12) for score in scores])
        return cls(speed, max(score.excess for score in scores))


@dataclass(frozen=True, kw_only=True)
class Objective:
    kind: Literal["latency", "throughput", "goodput", "capacity"] = "latency"
    """latency is decode speed. throughput counts prefill too. goodput is throughput within limits.
    capacity is the highest rate of requests within them."""
    ttft_ms: float | None = None
    """The limit on time to first token."""
    tpot_ms: float | None = None
    """The limit on time per output token after the first."""
    percentile: float = 99.0
    """The share of requests, in percent, that must keep to the limits."""
    max_devices: int | None = None
    """The most GPUs that one engine may use, or cores where there is no GPU."""
    per_device: bool = False
    """Divide the speed by the devices used: the right measure for filling a fleet with replicas."""

    def __post_init__(self) -> None:
        for name in ("ttft_ms", "tpot_ms"):
            if getattr(self, name) is not None:
                check_number(f"objective.{name}", getattr(self, name), 0, above=True)
        check_number("objective.percentile", self.percentile, 0, 100, above=True)
        if self.max_devices is not None:
            check_number("objective.max_devices", self.max_devices, 1, whole=True)
        if self.kind in ("goodput", "capacity") and not self.has_limits:
            raise InputError(
                f"objective={self.kind} needs a limit. Add objective.ttft_ms=N or objective.tpot_ms=N."
            )

    @property
    def has_limits(self) -> bool:
        return self.ttft_ms is not None or self.tpot_ms is not None

    @property
    def counts_prefill(self) -> bool:
        return self.kind != "latency" or self.has_limits

    def score(self, metrics: Metrics) -> Score:
        speed = metrics.tokens_per_second
        if self.kind != "latency" and speed:
            speed = 1 / (1 / speed + metrics.prefill_seconds_per_token)
        return self._score(speed, metrics.ttft, metrics.tpot, metrics.devices)

    @property
    def limits(self) -> tuple[Latency, ...]:
        both = (
            Latency("TTFT", self.percentile, (self.ttft_ms or 0) / 1000, None),
            Latency("TPOT", self.percentile, (self.tpot_ms or 0) / 1000, None),
        )
        return tuple(each for each in both if each.limit)

    @property
    def simulated_limits(self) -> Limits:
        ttft, tpot = (ms and ms / 1000 for ms in (self.ttft_ms, self.tpot_ms))
        return Limits(ttft, tpot, self.percentile)

    def service(self, samples: Sequence[Sample]) -> Service | None:
        return Service.of(samples, self.limits, self.percentile)

    def under_load(self, service: Service, arrivals: Arrivals, devices: int) -> Score:
        """Scores all streams together, or at a rate one request, since every config then gives one total.

        Wherever requests can queue, their wait counts. Otherwise serving one at a time would decode fastest.
        """
        if self.kind == "latency" and arrivals.concurrency == 1:
            speed = service.stream_tokens_per_second
        else:
            speed = service.tokens_per_second if arrivals.concurrency else service.request_tokens_per_second
        return self._score(speed, service.tail_ttft or 0.0, service.tail_tpot or 0.0, devices)

    def share_of_limits(self, ttft: float, tpot: float) -> float:
        return 1000 * max(ttft / (self.ttft_ms or math.inf), tpot / (self.tpot_ms or math.inf))

    def _score(self, speed: float, ttft: float, tpot: float, devices: int) -> Score:
        return Score(
            speed / (devices if self.per_device else 1), max(0.0, self.share_of_limits(ttft, tpot) - 1)
        )

    def __str__(self) -> str:
        parts = [f"{self.kind} per device" if self.per_device else self.kind]
        for name, ms in (("TTFT", self.ttft_ms), ("TPOT", self.tpot_ms)):
            if ms:
                parts.append(f"p{self.percentile:g} {name} at most {ms:g} ms")
        if self.max_devices is not None:
            parts.append(f"at most {self.max_devices} devices")
        return ", ".join(parts)
