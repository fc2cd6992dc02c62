"""From samples to figures with 95% confidence intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ssd_tune.measure.sample import Sample


@dataclass(frozen=True)
class Interval:
    """An estimate with its 95% bounds. One sample gives no bounds."""

    value: float
    low: float | None = None
    high: float | None = None

    def text(self, digits: int = 1, unit: str = "") -> str:
        bounds = "" if self.low is None else f" ({self.low:.{digits}f}–{self.high:.{digits}f})"
        if self.high is not None and self.high > 10 * self.value:
            bounds = " (too few rounds to bound)"
        return f"{self.value:.{digits}f}{unit}{bounds}"


@dataclass(frozen=True)
class Percentiles:
    """Seconds, over requests."""

    mean: float
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Percentiles | None":
        if not seconds:
            return None
        return cls(float(np.mean(seconds)), *(percentile(seconds, share) for share in (50, 90, 99)))


@dataclass(frozen=True)
class Speed:
    """One contender at one concurrency."""

    concurrency: int
    samples: int
    tokens_per_second: Interval
    """All streams together, decode only."""
    stream_tokens_per_second: float
    ttft: Percentiles | None = None
    """Time to first token, of requests that the prefix cache did not help."""
    tpot: Percentiles | None = None
    """Time per output token after the first."""
    tokens_per_round: float | None = None
    acceptance: float | None = None
    """Of the drafted tokens that the target judged, the share that it kept."""
    hit_rate: float | None = None
    joules_per_token: float | None = None


def percentile(values: Sequence[float], share: float) -> float:
    """Returns a percentile by linear interpolation, as in `vllm bench serve`."""
    return float(np.percentile(values, share))


def interval_around(value: float, log_values: Sequence[float]) -> Interval:
    """Returns Student's interval for a positive figure, from the scatter of its samples' logarithms."""
    from scipy.special import stdtrit  # slow to import

    count = len(log_values)
    if count < 2:
        return Interval(value)
    margin = float(stdtrit(count - 1, 0.975) * np.std(log_values, ddof=1)) / math.sqrt(count)
    return Interval(value, value * math.exp(-margin), value * math.exp(margin))


def pooled_speed(samples: Sequence[Sample]) -> float:
    return _share(sum(s.decode_tokens for s in samples), sum(s.decode_seconds for s in samples)) or 0.0


def speedup(samples: Sequence[Sample], baseline: Sequence[Sample]) -> Interval:
    """Returns the ratio of two contenders' speeds. Pairing their rounds cancels drift and prompt effects."""
    pairs = [(a, b) for a, b in zip(samples, baseline, strict=False) if a.decode_tokens and b.decode_tokens]
    value = _share(pooled_speed([a for a, _ in pairs]), pooled_speed([b for _, b in pairs])) or 0.0
    return interval_around(value, [math.log(a.tokens_per_second / b.tokens_per_second) for a, b in pairs])


def summarize(samples: Sequence[Sample]) -> Speed:
    """Returns the figures for the samples of one contender at one concurrency."""
    requests = [request for sample in samples for request in sample.requests]
    streamed = sum(max(0, request.tokens - 1) for request in requests)
    accepted = sum(sample.accepted for sample in samples)
    metered = [sample for sample in samples if sample.joules is not None]
    logs = [math.log(sample.tokens_per_second) for sample in samples if sample.decode_tokens]
    return Speed(
        concurrency=samples[0].concurrency,
        samples=len(samples),
        tokens_per_second=interval_around(pooled_speed(samples), logs),
        stream_tokens_per_second=_share(streamed, sum(r.decode_seconds for r in requests)) or 0.0,
        ttft=Percentiles.of([r.first_token_seconds for r in requests if not r.cached]),
        tpot=Percentiles.of([r.seconds_per_token for r in requests if r.seconds_per_token is not None]),
        tokens_per_round=_share(streamed, sum(sample.rounds for sample in samples)),
        acceptance=_share(accepted, accepted + sum(sample.rejections for sample in samples)),
        hit_rate=_share(sum(s.cache_hits for s in samples), sum(s.cache_lookups for s in samples)),
        joules_per_token=_share(
            sum(s.joules or 0.0 for s in metered), sum(r.tokens for s in metered for r in s.requests)
        ),
    )


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
