"""Spaces, objectives and what is refused before anything runs."""

from dataclasses import fields

import pytest

from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.policy import Strategy
from ssd_tune.plan import Demand
from ssd_tune.search.command_line import command_for, hide_password, without_password
from ssd_tune.search.objective import Metrics, Objective
from ssd_tune.search.passes import plan
from ssd_tune.search.passes.plan.deployments import plan_deployments
from ssd_tune.search.space import SearchSpace, point_of
from ssd_tune.settings import ModelSettings, load_group
from support.nvml import h100_node, install, install_host


def strategies(name, temperature=1.0, **overrides):
    space = load_group(SearchSpace, "space", name, overrides).for_workload(temperature)
    return [space.strategy(point, 0.6, 0.9) for point in space.points()]


def test_every_field_of_a_strategy_is_a_dimension_that_the_packaged_spaces_vary():
    found = strategies("default") + strategies("paper")
    for field in fields(Strategy):
        assert len({getattr(each, field.name) for each in found}) > 1, field.name


def test_the_default_keeps_to_coupled_and_the_paper_to_its_own_choices():
    assert {each.acceptance for each in strategies("default")} == {"coupled"}
    paper = [each for each in strategies("paper") if each.mode == "ssd"]
    assert {(each.acceptance, each.fan_out) for each in paper} == {
        ("rejection", "uniform"),
        ("rejection", "geometric"),
    }
    assert {each.saguaro_c for each in strategies("paper", temperature=0)} == {1.0}


def test_no_two_points_decode_alike_and_each_comes_back_from_its_strategy():
    space = load_group(SearchSpace, "space", "paper")
    points = list(space.points())
    assert [point_of(space.strategy(point, 0.6, 0.9)) for point in points] == points
    assert sum(point["mode"] == "sd" for point in points) == len(space.draft_length)


def test_geometric_takes_the_fitted_values_unless_they_are_given():
    found = {
        (s.geometric_a, s.geometric_r)
        for s in strategies("default", geometric_r=2)
        if s.fan_out == "geometric"
    }
    assert found == {(0.6, 2)}


def test_a_users_own_space_with_explicit_lists(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [default]\nmode: ssd\nfan_out: [[3, 1, 4]]\nfallback: draft\n"
    )
    found = strategies(str(tmp_path / "mine.yaml"))
    assert [each for each in found if not each.varies] == [Strategy("ar"), Strategy("ssd", 2, (3, 1, 4))]
    assert {each.fan_out for each in found[1:]} == {(3, 1, 4)}


def test_varying_proposals_add_few_points_and_what_cannot_run_is_left_out():
    found = strategies("default", acceptance=["coupled", "rejection"])
    trees = [each for each in found if each.is_tree]
    assert {each.acceptance for each in trees} == {"coupled"}
    assert {each.mode for each in found if each.proposer == "lookup"} == {"sd"}
    assert {each.draft_length for each in trees if each.tree_nodes == 7} == {1, 2, 3, 5, 7}
    assert sum(each.varies for each in strategies("default")) < 650
    assert any(each.is_tree for each in strategies("default", 0, acceptance=["rejection", "coupled"]))
    assert not any(each.varies for each in strategies("paper"))


def test_objectives_rank_by_limits_then_speed():
    metrics = Metrics(tokens_per_second=100, prefill_seconds_per_token=0.01, ttft=0.3, tpot=0.05, devices=5)
    assert Objective().score(metrics).rank == (0, 100)
    assert Objective(kind="throughput", per_device=True).score(metrics).rank == (0, 10)
    assert Objective(kind="goodput", ttft_ms=200, tpot_ms=100).score(metrics).rank == (
        pytest.approx(-0.5),
        50,
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("budget=2s", "The minimum is budget="),
        ("budget=5m workload.concurrency=[1,512]", "The minimum is budget="),
        ("objective=goodput", "needs a limit"),
        ("objective=latncy", "Did you mean 'latency'"),
        ("space.draft_length=[3,99]", "draft_length must be a whole number at least 1 and at most 16"),
        ("space.fan_out=[]", "space.fan_out is empty"),
        ("space.mode=ssd space.proposer=lookup", "has no draft to run beside the target"),
        ("space.tree_nodes=[500]", "tree_nodes must be a whole number"),
        ("space.ranks=[3]", "No placement in the search space"),
        ("from=missing.json", "missing.json"),
        ("model=llama3-70b", "Presets that fit: "),
    ],
)
def test_bad_input_exits_2_before_any_download(cli, monkeypatch, tmp_path, words, message):
    install_host(monkeypatch, cores=2, memory_gib=16)
    install(monkeypatch, h100_node(), visible="")
    for name in ("fetch", "check_pair"):
        monkeypatch.setattr(plan, name, lambda *_: pytest.fail("a download began"))
    result = cli("search", "model=smollm2", f"out={tmp_path / 'run'}", *words.split())
    assert (result.status, result.out) == (2, "") and message in result.err
    assert not (tmp_path / "run").exists()


def test_sd_gets_every_gpu_and_a_cap_holds_for_all_modes(monkeypatch):
    install(monkeypatch, h100_node())
    install_host(monkeypatch)
    model = load_group(ModelSettings, "model", "llama3-70b").for_planning()

    def placements(**demand):
        deployments = plan_deployments(
            model, probe_machine(), Demand(**demand), SearchSpace(), deterministic=True
        )
        return {str(deployment.placement): deployment for deployment in deployments}

    found = placements()
    assert {"8 GPUs, shared", "4 GPUs, shared", "4 GPUs + 1 GPU"} <= found.keys()
    assert (found["4 GPUs + 1 GPU"].replicas, found["4 GPUs + 1 GPU"].ar_replicas) == (1, 2)
    assert max(deployment.placement.gpus for deployment in placements(max_devices=4).values()) == 4


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://tuner:s3cr3t@db/studies",
        "postgresql://tuner:s3cr3t@t41l'@db:5432/studies",
        "postgresql://tuner@db/studies?password=s3cr3t&sslmode=require",
    ],
)
def test_a_password_is_hidden_in_commands_and_messages(url):
    for text in (
        without_password(command_for({"storage": url, "out": "a b"})),
        hide_password(f"bad {url}", url),
    ):
        assert "s3cr3t" not in text and "t41l" not in text and "tuner" in text and "studies" in text
