"""`plan` as a tool for sizing a deployment."""

import json
import math

import pytest

from ssd_tune.measure.traffic import Arrivals
from ssd_tune.plan import Demand, Figures, make_plan
from ssd_tune.plan.figures import gpu_times
from ssd_tune.plan.hardware import HardwareSettings
from ssd_tune.plan.lengths import Lengths, fixed_traffic
from ssd_tune.plan.presets import planned_configs
from ssd_tune.plan.replica import Replica
from ssd_tune.plan.sizing import size_deployments
from ssd_tune.settings import ModelSettings, load_group
from ssd_tune.simulation import Limits, Request, poisson, simulate

PLAIN = "model=llama3-8b", "model.draft=none", "hardware=1xh100", "max_batch=16"


def sized(cli, *words):
    result = cli("plan", *words, "json=true")
    assert result.status == 0, result.err
    return result.json["deployments"]


def test_one_request_at_a_time_takes_what_the_roofline_says(cli):
    plan = cli("plan", *PLAIN, "prompt_tokens=2048", "workload.max_tokens=100", "json=true").json
    (size,), (option,) = plan["deployments"], plan["options"]
    multiplying = 2 * 6.98e9 * 2048 / gpu_times("H100", Figures()).flops
    assert 1000 * multiplying < size["ttft_ms"] < 1300 * multiplying
    assert size["tpot_ms"] == pytest.approx(1000 / option["speed"], rel=0.005)
    assert size["tokens_per_second"] == pytest.approx(1e5 / (size["ttft_ms"] + 99 * size["tpot_ms"]))
    assert (size["replicas"], size["gpus"], size["machines"], size["draft_length"]) == (1, 1, 1, 0)


def test_speculation_is_simulated_at_the_tables_k_and_speed(cli):
    words = "model=llama3-70b", "hardware=2xh100", "workload.max_tokens=1000", "json=true"
    plan = cli("plan", *words).json
    (size,) = plan["deployments"]
    (option,) = (each for each in plan["options"] if each["name"] == size["name"] == "2 GPUs, shared")
    assert (size["mode"], size["draft_length"]) == ("sd", option["draft_length"])
    assert size["tpot_ms"] == pytest.approx(1000 / option["speed"], rel=0.01)


def test_no_more_requests_count_than_the_kv_pool_holds(cli):
    words = "model=llama3-70b", "hardware=2xh100", "concurrency=64", "prompt_tokens=1900", "json=true"
    plan = cli("plan", *words).json
    for option in plan["options"]:
        assert option["batch"] == option["capacity"]["kv_pages"] * 16 // 2032 < 64
    (size,) = plan["deployments"]
    assert size["in_flight"] <= size["max_batch"] <= size["kv_tokens"] // 2028
    assert size["replicas"] == math.ceil(64 / size["max_batch"]) == size["machines"] > 1
    assert size["gpus"] == 2 * size["replicas"]


def test_the_count_is_enough_in_a_longer_simulation_and_a_quarter_fewer_is_not():
    models = planned_configs(load_group(ModelSettings, "model", "llama3-8b"))
    plan = make_plan(*models, load_group(HardwareSettings, "hardware", "2xh100").machine(), Demand(16))
    traffic, limits, rate = fixed_traffic(1000, 50, 0, 4096), Limits(0.1, 0.012, 90), 200
    (size,) = size_deployments(plan, models, Figures(), {Arrivals(rate=rate): traffic}, limits, 16)
    found = (Replica.on(each, plan, models, Figures(), Lengths.of(traffic), 16) for each in plan.options)
    replicas = {each.option.placement: each for each in found if each}

    def holds(placement, gpus):
        requests = poisson([Request(1000, 50)] * 800, rate / (gpus // placement.gpus), seed=5)
        return limits.hold(simulate(replicas[placement].server, requests))

    assert size.limits_met and size.gpus > 4
    assert holds(size.placement, math.ceil(1.1 * size.gpus))
    assert not any(holds(each, int(0.75 * size.gpus)) for each in replicas)


def test_each_load_is_sized_and_a_tighter_limit_takes_more(cli):
    loose = sized(cli, *PLAIN, "workload.rate=[1,100]", "workload.concurrency=[40]")
    assert [tuple(each["arrivals"].values()) for each in loose] == [(40, None), (None, 1), (None, 100)]
    assert [each["replicas"] for each in loose[:2]] == [3, 1]
    assert loose[2]["in_flight"] < 1.5 * 16  # with no limit, the queue must still not grow
    (tight,) = sized(cli, *PLAIN, "workload.rate=100", "objective=capacity", "objective.ttft_ms=40")
    assert tight["replicas"] > loose[2]["replicas"]
    assert tight["tail_ttft_ms"] <= 40 < loose[2]["tail_ttft_ms"]
    assert 99 <= tight["goodput"] <= 100 <= tight["highest_rate"] < 130


def test_a_limit_out_of_reach_is_said_to_be_with_the_nearest(cli):
    words = "model=llama3-8b", "hardware=2xh100", "workload.rate=5", "objective.tpot_ms=1"
    (size,) = sized(cli, *words)
    assert (size["limits_met"], size["placement"]["draft"] != "none") == (False, True)
    assert (size["replicas"], size["gpus"], size["machines"], size["goodput"]) == (None,) * 4
    out = cli("plan", *words).out
    assert "NOT MET" in out and "Machines" not in out


def test_a_logs_common_prefix_shortens_ttft_as_prefix_tokens_does(cli, tmp_path):
    def row(number):
        messages = [
            {"role": "system", "content": "rule " * 1600},
            {"role": "user", "content": f"{number:398}"},
        ]
        return json.dumps({"messages": messages, "max_tokens": 20}).replace("  ", f"{number:02}")

    (path := tmp_path / "log.jsonl").write_text("\n".join(map(row, range(8))))
    lengths = "prompt_tokens=2100", "workload.max_tokens=20"
    (logged,), (cold,) = sized(cli, *PLAIN, f"workload.path={path}"), sized(cli, *PLAIN, *lengths)
    (warm,) = sized(cli, *PLAIN, *lengths, "prefix_tokens=2000")
    assert logged["ttft_ms"] == pytest.approx(warm["ttft_ms"], rel=0.05)
    assert logged["tokens_per_second"] == pytest.approx(warm["tokens_per_second"], rel=0.05)
    assert warm["ttft_ms"] < cold["ttft_ms"] / 4


def test_a_trace_is_sized_for_its_busiest_stretch(cli, tmp_path):
    times = [*range(1000), *(1000 + n / 100 for n in range(400))]
    rows = "".join(f"{time},6000,10\n" for time in times)
    (path := tmp_path / "trace.csv").write_text(f"Timestamp,Request tokens,Response tokens\n{rows}")
    words = f"workload.path={path}", "workload.rate=[1.4,trace]", "objective.ttft_ms=500"
    mean, own = sized(cli, *PLAIN, *words)
    assert mean["replicas"] == 1
    assert own["replicas"] >= 0.8 * 100 * mean["ttft_ms"] / 1000 > 5


def test_the_terminal_labels_the_predictions_and_prints_the_assumptions(cli):
    out = " ".join(cli("plan", *PLAIN, "workload.rate=2", "objective.ttft_ms=900").out.split())
    for text in (
        "Predicted deployment on the fewest machines, for p99 TTFT within 900 ms",
        "Replicas 1 GPUs 1 Machines 1",
        "prompts of 448 tokens and answers of 128",
        "ran 300 requests",
    ):
        assert text in out


def test_default_lengths_shrink_to_a_small_context(cli):
    plan = cli("plan", *PLAIN, "max_context=256", "json=true").json
    assert plan["demand"]["max_context"] == plan["lengths"]["longest"] == 256


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["prompt_tokens=0"], "prompt_tokens must be"),
        (["prompt_tokens=131072"], "exceed the model's context of 131,072"),
        (["prompt_tokens=100", "prefix_tokens=100"], "prefix_tokens must be"),
        (["prompt_tokens=100", "workload=chat"], "has its own prompts"),
        (["concurrency=0"], "concurrency must be"),
        (["concurrency=2", "workload.concurrency=4"], "Give one of them"),
        (["max_devices=2", "objective.max_devices=4"], "Give one of them"),
        (["max_batch=0"], "max_batch must be"),
        (["prefill_chunk=0"], "prefill_chunk must be"),
        (["objective=capacity", "objective.ttft_ms=9"], "Add workload.rate"),
    ],
)
def test_bad_settings(cli, words, message):
    result = cli("plan", *PLAIN, *words)
    assert (result.status, message in result.err) == (2, True), result.err


def test_a_large_fleet_changes_nothing_for_a_small_load_beside_it(cli):
    words = "model=llama3-8b", "hardware=8xl4", "max_batch=8", "max_devices=1"
    assert sized(cli, *words, "concurrency=4,3000")[0] == sized(cli, *words, "concurrency=4")[0]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["objective.per_device=true"], "per_device"),
        (["objective=throughput"], "objective=throughput"),
        (["workload=chat", "workload.max_tokens=200000"], "no room for a prompt"),
        (
            ["objective=capacity", "objective.ttft_ms=900", "workload.rate=trace", "workload.path=log"],
            "workload.rate=NUMBER",
        ),
    ],
)
def test_what_a_plan_would_ignore_is_refused(cli, words, named):
    result = cli("plan", *PLAIN, *words)
    assert result.status == 2 and named in result.err
