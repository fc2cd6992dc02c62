"""Judges the speed and the limits that a frozen file records against new runs at one concurrency."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, get_args

from ssd_tune.measure import Interval, Sample, Speed
from ssd_tune.measure.estimate import Estimate, estimate_samples
from ssd_tune.measure.statistics import summarize_with
from ssd_tune.report.loads import requests_of
from ssd_tune.report.rows import counts_of
from ssd_tune.results.evidence import Evidence, Latency, Result
from ssd_tune.results.service import latencies_of, steady
from ssd_tune.wording import duration

VerifyStatus = Literal["skipped", "pass", "warn", "cannot tell", "fail"]
"""From best to worst."""
Answer = tuple[VerifyStatus, str]


def worst_status(statuses: Iterable[VerifyStatus]) -> VerifyStatus:
    return max(statuses, key=get_args(VerifyStatus).index)


def limits_of(result: Result, objective: str) -> Sequence[Latency]:
    """Returns a result's limits. A file of the first release has them only in its objective's text."""
    found = re.findall(r"p([\d.]+) (TTFT|TPOT) at most ([\d.e+-]+) ms", objective)
    return result.latencies or [Latency(name, float(p), float(ms) / 1000, None) for p, name, ms in found]


def recorded_limits(evidence: Evidence | None) -> Sequence[Latency]:
    winner = evidence.contender("winner") if evidence else None
    found = limits_of(winner.results[0], evidence.objective) if evidence and winner and winner.results else ()
    return [Latency(each.name, each.percentile, each.limit, None) for each in found]


def judge_speed(
    samples: Sequence[Sample], recorded: Speed, tolerance: float, same_text: bool, varies: bool = False
) -> Answer:
    """Compares the time of a round, which the prompts hardly change.

    Where a proposal's size `varies` they do, so a longer round passes if it gives the recorded speed.
    `same_text` says that the draft should be accepted as often as recorded. A clear loss there fails too.
    """
    found, batch = estimate_samples({"tuned": samples}), recorded.concurrency
    if not found.rows:
        return "cannot tell", "no answer had a second token, so no round was timed."
    claimed, per_round = recorded.tokens_per_second, recorded.tokens_per_round or 1.0
    then = recorded.seconds_per_round or Interval(batch * per_round / claimed.value)
    now, speed = found.round_seconds("tuned"), found.speed("tuned")
    ratio = replace(now, log=math.log(then.value) - now.log).interval
    by_speed = varies and speed.value / claimed.value > ratio.value
    if by_speed:
        ratio = replace(speed, log=speed.log - math.log(claimed.value)).interval
    log_tokens = speed.log + now.log - math.log(batch)
    tokens = Estimate(log_tokens, speed.prompt_error, 0.0, speed.prompts, math.inf).interval
    detail = (
        f"a round takes {duration(now.value)} against {duration(then.value)}, which "
        f"{'with its tokens ' if by_speed else ''}is {ratio.text(2, '×')} "
        f"the recorded speed. These prompts gave {speed.interval.text(1, ' tok/s')}, at {tokens.value:.2f} "
        f"tokens a round against {per_round:.2f} ({counts_of(summarize_with(found, 'tuned', samples))})."
    )
    least = 1 - tolerance
    # The recorded tokens per round rest on a few prompts too, so their lower bound is the claim.
    fewest = least * per_round * (claimed.low or claimed.value) / claimed.value
    if same_text and speed.prompts > 1 and (tokens.high or math.inf) < fewest:
        return "fail", f"{detail} The draft is accepted less often than it was."
    if (ratio.high or math.inf) < least:
        return "fail", detail
    return "pass" if (ratio.low or 0) >= least else "cannot tell", detail


def judge_limit(samples: Sequence[Sample], limit: Latency) -> Answer:
    """Passes if the percentile is within the limit, and fails if clearly too many requests are over it."""
    found, seconds = limit.against(samples), latencies_of(steady(samples), limit.name)
    if found.measured is None:
        return "cannot tell", f"{limit.label} not timed, limit {duration(limit.limit)}."
    over = sum(each > limit.limit for each in seconds)
    detail = (
        f"{limit.label} {duration(found.measured)}, limit {duration(limit.limit)}, "
        f"with {over} over it in {requests_of(len(seconds), [limit])}."
    )
    return (
        "pass" if found.measured <= limit.limit else "fail" if found.clearly_over else "cannot tell",
        detail,
    )
