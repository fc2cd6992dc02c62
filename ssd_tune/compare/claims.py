"""Judges the speed and the limits that a frozen file records against new runs at one concurrency."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, get_args

from ssd_tune.measure import Interval, Sample, Speed
from ssd_tune.measure.estimate import Estimate, estimate_samples
from ssd_tune.measure.statistics import percentile, summarize_with
from ssd_tune.report.rows import counts_of, requests_of
from ssd_tune.results.evidence import Latency, Result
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
        f"{'with its tokens ' * by_speed}is {ratio.text(2, '×')} "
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
    from scipy.special import betaincinv  # slow to import

    requests = [request for sample in samples for request in sample.requests]
    times = (r.first_token_seconds if limit.name == "TTFT" else r.seconds_per_token for r in requests)
    if not (seconds := [each for each in times if each is not None]):
        return "cannot tell", f"{limit.label} not timed, limit {duration(limit.limit)}."
    measured, over = percentile(seconds, limit.percentile), sum(each > limit.limit for each in seconds)
    detail = (
        f"{limit.label} {duration(measured)}, limit {duration(limit.limit)}, "
        f"with {over} over it in {requests_of(len(seconds), [limit])}."
    )
    if measured <= limit.limit:
        return "pass", detail
    # Clopper and Pearson's lower bound on the share that is over. A batch stalls as one, so it counts once.
    late = len(samples) * over / len(seconds)
    share = betaincinv(late, len(samples) - late + 1, 0.025)
    return "fail" if share > 1 - limit.percentile / 100 else "cannot tell", detail
