"""The search's judgement of traffic, against long runs on simulated machines."""

from dataclasses import replace
from itertools import product
from statistics import median
from types import SimpleNamespace

import pytest

from ssd_runtime.timeline import Span
from ssd_tune.compare.traffic import ServedTraffic
from ssd_tune.measure import Load, RequestTiming, Sample
from ssd_tune.measure.steps import TimedStep, timed_steps
from ssd_tune.measure.traffic import Arrivals
from ssd_tune.search.objective import Objective
from ssd_tune.search.passes.confirm.serving import Serving
from ssd_tune.search.passes.freeze.config import spec_of
from ssd_tune.search.passes.freeze.summary import contenders
from ssd_tune.search.passes.freeze.verdict import verdict
from ssd_tune.search.passes.optimize.trials import Trials
from ssd_tune.search.passes.predict.step_fit import Observed, fit_factors
from ssd_tune.search.passes.predict.steps import Steps
from ssd_tune.search.passes.trace import Trace
from ssd_tune.simulation import Work
from support.simulation import MACHINES
from support.simulation.host import Noise
from support.simulation.small import SMALL_SPACE, run, small_machine, winner_of

SPACE = replace(SMALL_SPACE, draft_length=(2, 4), fan_out=("uniform",), fan_out_budget=(8,))
SPACE = replace(SPACE, prefill_chunk=(128,), max_batch=(8,))
QUIET = replace(small_machine("wide-cpu"), noise=Noise())


def search(machine=QUIET, **settings):
    return run(machine, **{"space": SPACE, "seconds": 160, "max_tokens": 48, **settings})


def truly(found, arrivals, config=None, requests=126):
    problem = found.measured.problem
    sample = found.runner.serve(config or winner_of(found), problem.prompts.traffic.load(arrivals, requests))
    return problem.objective.service([sample])


@pytest.fixture(scope="module")
def throughput():
    return search(kind="throughput", concurrency=(1, 8), seconds=200)


def test_the_figures_are_those_of_the_whole_policy_as_served(throughput):
    winner = contenders(throughput.measured)[-1]
    for load in winner.loads:
        true, ours = truly(throughput, load.arrivals), load.simulated
        assert (ours.ttft.p50, ours.tpot.p50, ours.tokens_per_second) == pytest.approx(
            (true.ttft.p50, true.tpot.p50, true.tokens_per_second), rel=0.2
        )
        assert 0 < load.measured.requests < ours.requests
    assert [each.speed.ttft for each in winner.results] == [each.measured.ttft for each in winner.loads]
    assert throughput.measured.ranking.confirmed
    assert all(f"tok/s at concurrency {each}" in verdict(throughput.measured) for each in (1, 8))


def test_the_fit_finds_the_costs_of_prompts_that_the_steps_were_made_with(throughput):
    predictor, config = throughput.measured.findings.predictor, winner_of(throughput)
    planted = {"prefill": 0.4, "attention": 1.5}
    steps, plain = Steps(predictor, config), config.policy.at(1)

    def seconds(factors, batch, tokens, start):
        work = Work(plain, batch, 0, 0, ((start, start + tokens),) if tokens else ())
        return steps.server(config, factors, ()).costs.step_seconds(work)

    timed = [
        TimedStep(
            seconds(planted, batch, tokens, start), 0, batch, 0, tokens, 0, start + tokens / 2, count=50
        )
        for batch, tokens, start in product((0, 2, 8), (0, 16, 120), (0, 900))
        if batch or tokens
    ]
    run = Observed(config, None, Sample(8, (), 1.0, 0, 0.0, steps=tuple(timed)))
    found = fit_factors(predictor, [run] * 4, {})
    for unseen in ((6, 26, 200), (0, 64, 1400)):
        assert seconds(found, *unseen) == pytest.approx(seconds(planted, *unseen), rel=0.04)
        assert seconds({}, *unseen) != pytest.approx(seconds(planted, *unseen), rel=0.08)

    slower = replace(run.sample, steps=tuple(replace(each, seconds=1.2 * each.seconds) for each in timed))
    drifted = fit_factors(predictor, [replace(run, sample=slower)] * 4, {})
    assert seconds(drifted, 5, 0, 0) / seconds(found, 5, 0, 0) == pytest.approx(1.2**0.5, rel=0.02)


def test_served_answers_give_the_lengths_of_prompts_that_were_not_traced(throughput):
    findings = replace(throughput.measured.findings, trace=Trace(), observed=())
    traffic = findings.predictor.problem.prompts.traffic
    load = traffic.load(Arrivals(4), 4)
    answers = [
        RequestTiming(n, 0, 0, ended=ended) for n, ended in ((5, True), (9, True), (2, False), (48, True))
    ]
    served = replace(findings, observed=[Observed(None, load, Sample(4, tuple(answers), 1.0, 0, 0.0))])
    assert findings.answer_lengths(traffic, 4) == [48] * 4
    assert served.answer_lengths(traffic, 4) == [5, 9, 2 + 64 // 2, 48]


def test_idle_time_is_in_no_step_whatever_a_draft_worker_does_meanwhile():
    def target(name, start, end, requests, **notes):
        return Span(
            "target", name, start, end, {"entry": 0, "requests": requests, "proposals": requests, **notes}
        )

    reading = {"tokens": 20, "position": 10}
    spans = [
        target("prefill", 1, 3, 0, **reading),
        target("verify", 4, 6, 1),
        Span("draft", "branches", 5, 7),
        Span("draft", "branches", 7, 8),
        Span("draft", "prefill", 100, 101, reading),
        target("prefill", 100, 102, 0, **reading),
        Span("draft", "prefill", 200, 201, reading),
        target("prefill", 201, 203, 0, **reading),
    ]
    assert [each.seconds for each in timed_steps(spans)] == [2, 3, 2, 3]


def test_a_config_far_behind_ar_does_not_win_for_being_the_only_one_served(monkeypatch):
    """As when a search is resumed with time to load one engine."""
    decide = Serving.decide

    def from_ssd(self, roles):
        only = roles["ssd"].deployment
        monkeypatch.setattr(Trials, "wait_to_load", lambda _, each: 0.0 if each == only else 1e6)
        monkeypatch.setattr(Serving, "_served", lambda *_: [])
        return decide(self, {**roles, "winner": roles["ssd"]})

    monkeypatch.setattr(Serving, "decide", from_ssd)
    rows = {each.role: each for each in contenders(search(kind="throughput", concurrency=(1, 8)).measured)}
    speeds = {role: rows[role].loads[-1].objective for role in ("ssd", "ar", "winner")}
    assert speeds["winner"] >= 0.98 * speeds["ar"] > speeds["ssd"]


def test_the_policy_keeps_up_with_each_single_mode_on_its_devices(throughput):
    roles = throughput.measured.ranking.roles
    modes = [
        role
        for role in ("winner", "ar", "sd", "ssd")
        if roles[role].deployment.ar_placement == roles["winner"].deployment.ar_placement
    ]
    for arrivals in (Arrivals(1), Arrivals(8)):
        speeds = {role: truly(throughput, arrivals, roles[role], 64).tokens_per_second for role in modes}
        assert speeds["winner"] >= 0.97 * max(speeds.values()) and len(speeds) > 1


def test_the_limits_hold_just_below_the_capacity_and_not_well_above_it():
    limits = {"ttft_ms": 2500, "tpot_ms": 150, "percentile": 90}
    found = search(deployments=QUIET.deployments[:1], kind="capacity", concurrency=(1, 4, 16), **limits)
    winner = contenders(found.measured)[-1]
    below, above = (
        truly(found, Arrivals(rate=share * winner.capacity), requests=300) for share in (0.9, 1.3)
    )
    assert below.tail_ttft <= 2.5 and below.tail_tpot <= 0.15
    assert above.tail_ttft > 2.5 or above.tail_tpot > 0.15
    assert winner.meets_limits and winner.loads[-1].measured.requests > 10
    assert f"{winner.capacity:.3g} requests/s within the limits" in verdict(found.measured)
    tails = [each.simulated.tail_ttft for each in winner.curve]
    assert tails == sorted(tails) and found.measured.seconds <= 1.05 * 160


def test_a_limit_on_time_per_token_lowers_the_budget_of_tokens():
    space = replace(SPACE, prefill_chunk=(8, 32, 128), max_batch=(2, 8))
    found = search(
        deployments=QUIET.deployments[:1],
        kind="goodput",
        tpot_ms=75,
        space=space,
        percentile=90,
        concurrency=(4,),
    )
    frozen = spec_of(winner_of(found), found.measured).capacity
    assert frozen.prefill_chunk < 128 and frozen.max_batch == 8
    short, long = found.measured.problem.prompts.numbered[:2]
    load = Load([short, (long * 100)[:1500]], 40, 2, cold=True, ignore_eos=True, times=(0, 0.4))
    tuned, untuned = (
        found.runner.serve(each, load).requests[0].seconds_per_token
        for each in (winner_of(found), winner_of(found).unscheduled)
    )
    assert tuned < 1.2 * 0.075 < untuned  # the workload had no prompt so long


def test_at_a_rate_requests_arrive_by_the_clock():
    found = search(deployments=QUIET.deployments[:1], rates=(Arrivals(rate=0.3),), concurrency=(1, 4))
    (load,) = contenders(found.measured)[-1].loads
    gaps = [each.times[-1] / (len(each.times) - 1) for _, each in found.runner.served if len(each.times) > 4]
    assert median(gaps) == pytest.approx(1 / 0.3, rel=0.3) and load.arrivals.rate == 0.3
    assert load.simulated.requests_per_second == pytest.approx(0.3, rel=0.05)
    assert "for each request at 0.3 requests/s" in verdict(found.measured)


def test_a_limit_outranks_speed_and_the_nearest_is_named_when_none_is_met():
    fastest = search(kind="latency", ttft_ms=10_000).measured  # SSD reads prompts on half the cores
    rows = {each.role: each.results[0].latencies[0].value for each in contenders(fastest)}
    assert fastest.ranking.roles["winner"].mode == "ssd" and rows["sd"] < 0.7 * rows["ssd"]
    found = search(kind="latency", ttft_ms=800 * rows["ssd"])
    assert winner_of(found).mode == "sd" and contenders(found.measured)[-1].meets_limits
    untimed = replace(found.measured, findings=replace(found.measured.findings, served={}))
    assert verdict(untimed).endswith("it is predicted to miss the limits.")
    found = search(deployments=QUIET.deployments[:1], kind="capacity", ttft_ms=100 * rows["sd"], seconds=60)
    assert verdict(found.measured).startswith("Nothing meets the limits")
    assert contenders(found.measured)[-1].meets_limits is False


def test_a_limit_out_of_reach_leaves_time_to_measure_by_how_much_on_slow_loading_gpus():
    found = search(MACHINES["8xh100"](0), kind="goodput", ttft_ms=5, concurrency=(1, 4), seconds=600)
    assert verdict(found.measured).startswith("Nothing meets the limits")
    assert all(each.speed.requests for each in contenders(found.measured)[-1].results)


def test_a_capacity_that_there_was_no_time_to_serve_is_shown_as_not_timed(monkeypatch):
    monkeypatch.setattr(Trials, "serve", lambda *_: None)
    found = search(deployments=QUIET.deployments[:1], kind="capacity", ttft_ms=2500, seconds=60)
    winner = contenders(found.measured)[-1]
    (load,) = winner.loads
    assert load.arrivals.rate == pytest.approx(0.9 * winner.capacity, rel=0.01) and load.measured is None
    assert winner.meets_limits is None and not found.measured.ranking.confirmed


@pytest.mark.parametrize("arrivals", [Arrivals(rate=40), Arrivals(8)], ids=str)
def test_a_config_that_decodes_fast_by_making_requests_queue_loses_under_latency(arrivals):
    def score(stream, request):
        speeds = {"stream_tokens_per_second": stream, "request_tokens_per_second": request}
        service = SimpleNamespace(**speeds, tokens_per_second=8 * request, tail_ttft=1.0, tail_tpot=0.1)
        return Objective().under_load(service, arrivals, 1).rank

    assert score(stream=100, request=12) < score(stream=40, request=35)


def test_sparse_traffic_is_served_for_two_minutes_at_most(throughput):
    served = ServedTraffic(throughput.measured.problem.prompts, ())
    assert served.count(Arrivals(rate=10), 6) == 24 and 1 <= served.count(Arrivals(rate=0.01), 6) <= 4
