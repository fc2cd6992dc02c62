from dataclasses import replace

import pytest

from ssd_tune.compare.claims import judge_limit, judge_speed, limits_of
from ssd_tune.measure import Interval, RequestTiming, Sample, Speed
from ssd_tune.results.evidence import Latency, Result
from ssd_tune.search.objective import Objective

RECORDED = Speed(1, 40, Interval(100, 95, 105), 100, tokens_per_round=3, seconds_per_round=Interval(0.03))


def runs(seconds, tokens=(3,), count=8, batch=1):
    """Returns runs of 10 rounds, which take the given seconds and tokens a round in turn."""

    def run(number):
        took, got = 10 * seconds[number % len(seconds)], 10 * tokens[number % len(tokens)]
        request = RequestTiming(1 + got, took, took, rounds=10, prompt=number)
        return Sample(batch, (request,) * batch, took, batch * got, took, 10 * batch, 10 * batch, time=number)

    return list(map(run, range(count)))


@pytest.mark.parametrize(
    ("seconds", "tokens", "same_text", "expected"),
    [
        ([0.030], [3], True, "pass"),
        ([0.040], [3], True, "fail"),
        ([0.040], [5], False, "fail"),  # easier prompts hide no slower round
        ([0.030], [1, 5], True, "pass"),  # nor do varied ones blur it
        ([0.030], [2], False, "pass"),
        ([0.030], [2], True, "fail"),
        ([0.020, 0.045], [3], True, "cannot tell"),
    ],
)
def test_speed(seconds, tokens, same_text, expected):
    assert judge_speed(runs(seconds, tokens), RECORDED, 0.15, same_text)[0] == expected


def test_one_run_cannot_tell():
    assert judge_speed(runs([0.001], count=1), RECORDED, 0.15, True)[0] == "cannot tell"


def test_a_first_release_speed_gives_its_time_per_round():
    recorded = Speed(4, 2, Interval(400, 150, 1000), 100, tokens_per_round=3)
    status, detail = judge_speed(runs([0.03], [2], batch=4), recorded, 0.15, True)
    assert status == "pass" and "30.0 ms against 30.0 ms" in detail
    assert "266.7 tok/s (26" in detail
    assert "at 2.00 tokens a round against 3.00 (8 prompts, 672 tokens, 80 rounds)" in detail


@pytest.mark.parametrize(
    ("late", "batch", "expected"),
    [(0, 1, "pass"), (1, 1, "cannot tell"), (1, 16, "cannot tell"), (4, 1, "fail")],
)
def test_a_limit_fails_only_if_clearly_too_many_are_over(late, batch, expected):
    samples = runs([0.5] * late + [0.01] * (8 - late), batch=batch)
    status, detail = judge_limit(samples, Latency("TTFT", 95, 1.0, None))
    assert status == expected and f"with {late * batch} over it in {8 * batch} requests" in detail


def test_with_no_second_token_nothing_is_met():
    samples = runs([0.01], [0])
    assert judge_limit(samples, Latency("TPOT", 95, 1.0, None))[0] == "cannot tell"
    assert judge_speed(samples, RECORDED, 0.15, True)[0] == "cannot tell"


def test_limits_come_from_the_result_or_else_the_objectives_text():
    result = Result(RECORDED, None, 100)
    text = str(Objective(ttft_ms=3000, tpot_ms=12.5, percentile=99.9))
    assert limits_of(result, text) == [Latency("TTFT", 99.9, 3, None), Latency("TPOT", 99.9, 0.0125, None)]
    own = (Latency("TTFT", 50, 1, 0.5),)
    assert limits_of(replace(result, latencies=own), text) == own


@pytest.mark.parametrize(("tokens", "expected"), [(5, "pass"), (3, "fail")])
def test_where_proposals_vary_a_longer_round_must_give_more_tokens(tokens, expected):
    assert judge_speed(runs([0.045], [tokens]), RECORDED, 0.15, False, varies=True)[0] == expected
