"""From samples to figures with 95% confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ssd_tune.measure.estimate import Estimates, Interval, Key, estimate_samples
from ssd_tune.measure.sample import Sample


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
    """Time to first token, of all requests as they were served."""
    tpot: Percentiles | None = None
    """Time per output token after the first."""
    tokens_per_round: float | None = None
    acceptance: float | None = None
    """Of the drafted tokens that the target judged, the share that it kept."""
    hit_rate: float | None = None
    joules_per_token: float | None = None
    seconds_per_round: Interval | None = None
    prompts: int = 0
    """The distinct prompts behind `tokens_per_round`, whose answers have `tokens` in all."""
    tokens: int = 0
    rounds: int = 0
    """The rounds behind `seconds_per_round`, from `samples` runs."""
    requests: int = 0
    """The requests behind `ttft` and `tpot`."""
    basis: Literal["clock", "replay", "predicted"] = "clock"
    """`clock`: its own tokens over its own seconds. `replay`: its own seconds per round, with tokens per
    round replayed from the trace that all contenders share. `predicted`: it was not timed."""
    rows_per_round: float | None = None
    """Of one request in the target's pass: its proposal, and the token before."""
    copied: float | None = None
    """The share of the decoded tokens that lookup proposed."""


def percentile(values: Sequence[float], share: float) -> float:
    """Returns a percentile by linear interpolation, as in `vllm bench serve`."""
    return float(np.percentile(values, share))


def speedup(samples: Sequence[Sample], baseline: Sequence[Sample]) -> Interval:
    """Returns the ratio of two contenders' speeds. Runs in alternation, on equal prompts, narrow it most."""
    found = estimate_samples({"ours": samples, "theirs": baseline})
    return found.speed("ours", over="theirs").interval if len(found.rows) == 2 else Interval(0.0)


def summarize(samples: Sequence[Sample]) -> Speed:
    """Returns the figures for the samples of one contender at one concurrency."""
    return summarize_with(estimate_samples({"ours": samples}), "ours", samples)


def summarize_with(estimates: Estimates[Key], key: Key, samples: Sequence[Sample]) -> Speed:
    """Returns the figures for the samples of one of several contenders that were estimated together."""
    requests = [request for sample in samples for request in sample.requests]
    streamed = sum(max(0, request.tokens - 1) for request in requests)
    accepted = sum(sample.accepted for sample in samples)
    rounds = sum(sample.rounds for sample in samples)
    metered = [sample for sample in samples if sample.joules is not None]
    speed = Speed(
        concurrency=samples[0].concurrency,
        samples=len(samples),
        tokens_per_second=Interval(0.0),
        stream_tokens_per_second=_share(streamed, sum(r.decode_seconds for r in requests)) or 0.0,
        ttft=Percentiles.of([r.first_token_seconds for r in requests]),
        tpot=Percentiles.of([r.seconds_per_token for r in requests if r.seconds_per_token is not None]),
        tokens_per_round=_share(
            streamed - sum(r.free_tokens for r in requests), rounds - sum(r.free_rounds for r in requests)
        ),
        rows_per_round=_share(rounds + sum(sample.drafted for sample in samples), rounds),
        copied=_share(sum(sample.copied_tokens for sample in samples), streamed),
        acceptance=_share(accepted, accepted + sum(sample.rejections for sample in samples)),
        hit_rate=_share(sum(s.cache_hits for s in samples), sum(s.cache_lookups for s in samples)),
        joules_per_token=_share(
            sum(s.joules or 0.0 for s in metered), sum(r.tokens for s in metered for r in s.requests)
        ),
        prompts=len({(n,) if r.prompt is None else r.prompt for n, r in enumerate(requests)}),
        tokens=sum(request.tokens for request in requests),
        rounds=round(sum(sample.decode_rounds / sample.concurrency for sample in samples)),
        requests=len(requests),
    )
    if key not in estimates.rows:
        return speed
    per_round = estimates.round_seconds(key).interval if speed.rounds else None
    return replace(speed, tokens_per_second=estimates.speed(key).interval, seconds_per_round=per_round)


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
