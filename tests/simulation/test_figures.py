"""The simulator's figures, against cases that can be worked out by hand."""

import subprocess
import sys
from dataclasses import dataclass, replace

import pytest

from ssd_runtime import Capacity, InputError, Policy, PolicyEntry, Strategy
from ssd_tune.simulation import Limits, Request, Run, Served, Server, at_rate, highest_rate, poisson, simulate

AR, SD = Strategy("ar"), Strategy("sd", 3)


@dataclass
class Linear:
    """A pass takes 10 ms, and 1 ms for each token of a prompt. The draft reads twice as fast."""

    def step_seconds(self, work):
        return 0.01 + 0.001 * work.prefill_tokens

    def draft_prefill_seconds(self, start, end):
        return 0.0005 * (end - start)

    def round_tokens(self, strategy, request):
        return 2.5


def server(strategy=AR, **capacity):
    policy = strategy if isinstance(strategy, Policy) else Policy.always(strategy)
    return Server(Capacity(**{"prefill_chunk": 100, **capacity}), policy, Linear())


def test_a_lone_request_has_vllms_figures():
    run = simulate(server(), [Request(250, 101, arrival=5.0)])
    (served,) = run.requests
    assert (served.ttft, served.tpot, served.longest_gap) == pytest.approx((0.28, 0.01, 0.01))
    assert (run.steps, run.tokens_per_second) == (103, pytest.approx(101 / 1.28))


@pytest.mark.parametrize(("worker", "ttft", "decode"), [(False, 0.28 + 0.1, 0.4 + 0.025), (True, 0.28, 0.4)])
def test_the_drafts_prefill_is_paid_where_it_shares_the_device(worker, ttft, decode):
    (served,) = simulate(replace(server(SD), draft_worker=worker), [Request(250, 101)]).requests
    assert (served.ttft, 100 * served.tpot) == pytest.approx((ttft, decode))


def test_a_burst_that_will_not_speculate_has_plain_decodings_first_tokens():
    burst, switching = [Request(250, 50)] * 4, Policy((PolicyEntry(1, SD), PolicyEntry(3, AR)))
    plain, tuned, always = (
        [r.ttft for r in simulate(server(p), burst).requests] for p in (AR, switching, SD)
    )
    assert tuned == plain
    assert all(ours < theirs for ours, theirs in zip(tuned, always, strict=True))


def test_a_shared_prefix_is_read_once_even_by_requests_that_arrive_together():
    requests = [Request(70, 5, prefix=range(4))] * 3 + [Request(70, 5, prefix=range(9, 13))]
    assert [r.cached_tokens for r in simulate(server(), requests).requests] == [0, 64, 64, 0]
    assert not any(
        r.cached_tokens for r in simulate(replace(server(), prefix_cache=False), requests).requests
    )


@pytest.mark.parametrize("budget", [17, 101])
def test_the_budget_bounds_a_streams_gaps(budget):
    stream, _ = simulate(server(prefill_chunk=budget), [Request(1, 300), Request(1500, 1, 0.1)]).requests
    assert stream.longest_gap == pytest.approx(0.01 + 0.001 * (budget - 1))


def test_a_client_sends_its_next_request_as_one_ends():
    requests = simulate(server(), [Request(10, 5), Request(10, 50), Request(10, 5)], clients=2).requests
    assert [each.arrival for each in requests] == [0, 0, requests[0].end]


def test_goodput_counts_the_requests_that_meet_every_limit():
    run = Run([Served(0, 1, 2, 11), Served(0, 3, 4, 11), Served(0, 1, 10, 11), Served(0, 1, 1, 1)])
    assert Limits(ttft=2, tpot=0.5).goodput(run) == 0.2
    assert Limits(ttft=2, tpot=0.5, percentile=50).hold(run)
    assert not Limits(ttft=2).hold(run)
    assert not Limits(tpot=0.5).hold(run)


def test_the_highest_rate_is_where_the_limits_stop_holding():
    requests, limits = poisson([Request(90, 20)] * 200, 1), Limits(ttft=0.5, tpot=0.05, percentile=95)
    rate = highest_rate(server(), requests, limits)
    assert limits.hold(simulate(server(), at_rate(requests, rate)))
    assert not limits.hold(simulate(server(), at_rate(requests, 1.1 * rate)))
    assert highest_rate(server(), requests[:20], Limits(ttft=0.09)) == 0


def test_no_rate_is_above_what_a_full_queue_gets():
    requests = poisson([Request(90, 11)] * 50, 1)
    assert highest_rate(server(max_batch=1), requests, Limits(tpot=1)) == pytest.approx(1 / 0.2)


def test_ten_times_the_overload_runs_ten_times_the_lines():
    def lines(count):
        requests, total, before = poisson([Request(40, 20, prefix=range(1))] * count, 1000), 0, sys.gettrace()

        def trace(*_):
            nonlocal total
            total += 1
            return trace

        sys.settrace(trace)
        try:
            simulate(server(SD, kv_pages=20), requests)
        finally:
            sys.settrace(before)
        return total

    assert lines(400) < 11 * lines(40)


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ([], "no requests"),
        ([Request(0, 1)], "needs a prompt"),
        ([Request(1, 1, float("nan"))], "finite arrival"),
        ([Request(4000, 97)], "exceeds max_context=4096"),
        ([Request(60, 6)], "never fit the KV pool of 64"),
    ],
)
def test_requests_that_cannot_be_served_are_refused(requests, message):
    with pytest.raises(InputError, match=message):
        simulate(server(kv_pages=4), requests)


def test_it_imports_no_torch():
    code = "import sys, ssd_tune.simulation; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
