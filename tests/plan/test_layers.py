"""What experts and windows change in a plan."""

import json

import pytest

from ssd_runtime.hardware.binding import assign
from ssd_runtime.hardware.memory import Resident
from ssd_runtime.models.families import parse_config
from ssd_runtime.placement import Placement
from ssd_tune.plan import Demand, Figures, make_plan
from ssd_tune.plan.calibration import KERNELS
from ssd_tune.plan.figures import gpu_times
from ssd_tune.plan.hardware import HardwareSettings
from ssd_tune.plan.roofline import Traffic, timers
from ssd_tune.settings import load_group
from support.sketches import preset_sources

ONE_GPU = Placement("gpu", 1)


def machine(name):
    return load_group(HardwareSettings, "hardware", name).machine()


def changed(preset, **changes):
    return parse_config(json.loads(preset_sources(preset)[0].config_json) | changes, preset)


def seconds(config, rows=1, batch=1, context=1):
    work = Resident(config, "bf16"), None, Traffic(batch, context, 0), Figures()
    return timers(assign(ONE_GPU, machine("1xh100")), *work)[0].seconds(rows)


def as_dense():
    """Qwen3-30B-A3B with an MLP as large as the eight experts that a row reads."""
    return changed("qwen3-30b-a3b", mlp_only_layers=list(range(48)), intermediate_size=8 * 768)


def test_a_verify_reads_the_experts_that_its_rows_touch():
    config, expert = (
        changed("qwen3-30b-a3b"),
        48 * 3 * 2048 * 768 * 2 / gpu_times("H100", Figures()).bandwidth,
    )
    for rows, choosing in ((16, 8), (81, 27)):  # rows choose alike
        touched = 128 * (1 - (120 / 128) ** choosing)
        assert seconds(config, rows) - seconds(config, 1) == pytest.approx((touched - 8) * expert, rel=0.01)


def test_an_expert_layer_pays_for_its_router_and_routing():
    more = seconds(changed("qwen3-30b-a3b")) - seconds(as_dense())
    assert more == pytest.approx(
        48 * (KERNELS["H100"].product_seconds + KERNELS["H100"].routing_seconds), rel=0.02
    )


def test_experts_shorten_the_best_k_until_a_batch_reads_them_all():
    quick_draft = json.loads(preset_sources("qwen3-30b-a3b")[1].config_json) | {"num_hidden_layers": 4}

    def best_k(target, concurrency):
        demand = Demand(max_devices=1, concurrency=concurrency)
        options = make_plan(target, parse_config(quick_draft, "draft"), machine("8xh200"), demand).options
        return next(each.draft_length for each in options if each.mode == "sd")

    experts = changed("qwen3-30b-a3b")
    assert best_k(experts, 1) + 2 <= best_k(as_dense(), 1)
    assert best_k(experts, 1) + 2 <= best_k(experts, 32)


def test_a_window_saves_time_and_no_memory():
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    whole, windowed = (changed("llama3-8b", **mistral, sliding_window=each) for each in (None, 1024))
    assert seconds(windowed, batch=8, context=8192) == seconds(whole, batch=8, context=1024)
    assert seconds(windowed, batch=8, context=8192) < 0.8 * seconds(whole, batch=8, context=8192)
    first, second = (make_plan(each, None, machine("1xh100"), Demand(256)).best for each in (whole, windowed))
    assert (first.capacity, first.memory) == (second.capacity, second.memory)


def test_a_preset_with_no_draft_is_planned_with_lookup_or_itself(cli):
    words = "plan", "model=granite-1b-a400m", "hardware=1xh100", "json=true"
    plan = cli(*words).json
    assert (plan["suggested_draft"], list(plan["options"][0]["proposals"])) == (None, ["lookup"])
    assert "reads 1.9× one row's weights" in plan["assumptions"][-1]
    assert "sd" in {each["mode"] for each in cli(*words, "model.draft=self").json["options"]}
