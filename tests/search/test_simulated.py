"""The search's judgement, on a simulated machine whose true speeds are known."""

from collections import Counter
from dataclasses import replace

import optuna
import pytest

from ssd_runtime.placement import Placement
from ssd_tune.search.findings import contenders, cost_model_error, trial_records
from ssd_tune.search.pipeline import measure
from ssd_tune.search.site import Setup
from ssd_tune.search.verdict import verdict
from support.simulated_rig import SHARED, SPACE, SPLIT, SimulatedRig, every_setup, make_site, make_tour

SSD_WINS = {"stream": {1: 0.1, 2: 0.1}, "row": {1: 0.012, 2: 0.012}, "draft_stream": 0.01}


def run(rig, *sites, **settings):
    tour = make_tour(rig, sites or (SHARED, SPLIT), **settings)
    return tour, measure(tour).ranking


def regret(rig, ranking, sites=(SHARED, SPLIT)):
    (setup,) = ranking.roles["winner"].setups
    return 1 - rig.true_speed(setup) / max(map(rig.true_speed, every_setup(sites)))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("machine", "mode"), [({}, "sd"), (SSD_WINS, "ssd")])
def test_finds_the_optimum_through_noise_within_its_budget(machine, mode, seed):
    rig = SimulatedRig(seed=seed, **machine)
    tour, ranking = run(rig)
    assert ranking.confirmed and ranking.roles["winner"].mode == mode
    assert regret(rig, ranking) <= 0.03
    assert 0.9 * 300 <= rig.clock <= 1.05 * 300
    assert set(rig.loads.values()) == {1}
    assert cost_model_error(trial_records(tour)) <= 0.1
    (winner,), (plain,) = ranking.roles["winner"].setups, ranking.roles["ar"].setups
    true_speedup = rig.true_speed(winner) / rig.true_speed(plain)
    assert ranking.speedups[winner].value == pytest.approx(true_speedup, rel=0.1)
    assert ranking.speedups[winner].low < ranking.speedups[winner].value < ranking.speedups[winner].high
    assert [each.role for each in contenders(ranking, tour)] == [
        *("ar", "sd", "ssd", "hand_set_ssd", "winner_default_tiles", "winner")
    ]
    why = "SSD hides" if mode == "ssd" else "leaves the target 1 core in place of 2 cores"
    assert why in verdict(ranking, tour)


@pytest.mark.parametrize(
    "slowness", [lambda t: 1 + t / 300, lambda t: 2 - t / 300], ids=["slowing", "quickening"]
)
@pytest.mark.parametrize("machine", [{"stream": {1: 0.075, 2: 0.06}, "row": {1: 0.012, 2: 0.008}}, SSD_WINS])
def test_a_slow_drift_crowns_no_wrong_winner(machine, slowness):
    rig = SimulatedRig(noise=0.02, slowness=slowness, **machine)
    assert regret(rig, run(rig)[1]) <= 0.03


def test_ar_wins_where_the_draft_is_useless():
    tour, ranking = run(SimulatedRig(acceptance={"draft": 0.02}), seconds=150)
    winner = ranking.roles["winner"]
    assert (winner.label, winner.placement, winner.draft) == ("AR", Placement("cpu", 1, 2), None)
    assert verdict(ranking, tour).startswith("AR wins on 2 cores")


def test_the_better_of_two_drafts_wins_and_the_target_answers_once():
    sites = [make_site(SHARED.placement, name) for name in ("poor", "good")]
    rig = SimulatedRig(acceptance={"poor": 0.4, "good": 0.8})
    _, ranking = run(rig, *sites, seconds=200)
    assert ranking.roles["winner"].draft == "good"
    traced = Counter(load.prompts[0][0] for _, load in rig.runs if load.concurrency > 1)
    assert set(traced.values()) == {1}


def test_each_concurrency_gets_its_own_entry():
    rig = SimulatedRig(noise=0.02)
    _, ranking = run(rig, seconds=900, concurrency=(1, 4, 16))
    winner = ranking.roles["winner"]
    assert (winner.policy.at(1).mode, winner.policy.at(16).mode) == ("sd", "ar")
    for setup in winner.setups:
        best = max(map(rig.true_speed, every_setup([winner.site], setup.concurrency)))
        assert winner.policy.at(setup.concurrency) == setup.strategy
        assert rig.true_speed(setup) >= 0.97 * best


def test_sites_that_cannot_be_loaded_together_confirm_in_mirrored_blocks():
    sites = [replace(site, memory={"host": 0.7}) for site in (SHARED, SPLIT)]
    rig = SimulatedRig(noise=0.02, **SSD_WINS)
    _, ranking = run(rig, *sites)
    held_out = [setup.site for setup, load in rig.runs if 96 <= load.prompts[0][0] < 128]
    blocks = [site for site, before in zip(held_out, [None, *held_out], strict=False) if site != before]
    assert len(blocks) == 3 and blocks[0] == blocks[2]
    assert regret(rig, ranking) <= 0.03


def test_the_search_never_sees_a_held_out_prompt():
    rig = SimulatedRig()
    make_tour(rig, seconds=120).run()
    assert max(prompt[0] for _, load in rig.runs for prompt in load.prompts) < 96


@pytest.mark.parametrize("kind", ["crashed", "hung", "out_of_memory"])
def test_a_failed_trial_costs_only_itself_and_is_never_tried_again(kind):
    def fault(what):
        return kind if isinstance(what, Setup) and what.strategy.lookahead == 5 else None

    storage, rig = optuna.storages.InMemoryStorage(), SimulatedRig(fault=fault)
    for _ in range(2):  # the second run resumes
        tour, ranking = run(rig, SHARED, storage=storage, seconds=150)
        assert ranking.confirmed and ranking.roles["winner"].mode == "sd"
    assert [setup.strategy.lookahead for setup, _ in rig.runs].count(5) == 1
    assert [(each.state, each.cause) for each in trial_records(tour) if each.cause] == [
        (kind, "A planted fault.")
    ]
    study = optuna.load_study(study_name=None, storage=storage)
    assert [trial.constraints["failed"] for trial in study.trials].count(1) == 1


def test_a_site_that_cannot_load_is_left_alone():
    rig = SimulatedRig(fault=lambda what: "out_of_memory" if what == SPLIT else None)
    tour, ranking = run(rig, seconds=150)
    assert rig.loads[SPLIT] == 1
    assert "SSD was not measured: its trials failed" in verdict(ranking, tour)


def test_a_winner_that_dies_on_the_longest_request_is_replaced():
    rig = SimulatedRig()
    rig.fault = lambda what: (
        isinstance(what, Setup)
        and what.strategy.lookahead
        and rig.runs[-1][1].prompts[0][0] == 200
        and "crashed"
    )
    assert run(rig, SHARED, seconds=150)[1].roles["winner"].label == "AR"


def test_disturbed_rounds_are_left_out_and_lasting_disturbance_confirms_nothing():
    def burst(seconds):
        return 200 < seconds < 215

    rig = SimulatedRig(
        slowness=lambda t: 1 + 3 * burst(t), disturbance=lambda t: "a job ran" if burst(t) else None
    )
    _, ranking = run(rig)
    assert ranking.confirmed and "left out" in ranking.warnings[0] and regret(rig, ranking) <= 0.03
    _, ranking = run(SimulatedRig(disturbance=lambda t: "a job ran"), SHARED, seconds=100)
    assert not ranking.confirmed and "a job ran" in ranking.warnings[0]


@pytest.mark.parametrize(("gap", "found"), [(0.001, "near_tie"), (2.0, "diverged")])
def test_outputs_are_compared_with_ars(gap, found):
    rig = SimulatedRig(corrupt=lambda setup: setup.strategy.mode == "sd", gap=gap)
    _, ranking = run(rig, SHARED, seconds=100)
    assert (ranking.outputs["ar"], ranking.outputs["sd"]) == ("equal", found)


def test_a_limit_outranks_speed_and_the_nearest_is_named_when_none_is_met():
    machine = {**SSD_WINS, "row": {1: 0.016, 2: 0.004}}  # SSD decodes faster, but reads prompts slower
    _, ranking = run(SimulatedRig(**machine), seconds=400, kind="goodput", ttft_ms=300)
    winner = ranking.roles["winner"]
    assert winner.site == SHARED and ranking.merits[winner.setups[0]].excess == 0
    tour, ranking = run(SimulatedRig(**machine), seconds=400, kind="goodput", ttft_ms=90)
    assert verdict(ranking, tour).startswith("Nothing meets the limits")
    assert ranking.merits[ranking.roles["winner"].setups[0]].excess == pytest.approx(1.0)


def test_a_second_search_reuses_the_trace_and_ends_sooner():
    first, second = SimulatedRig(), SimulatedRig()
    run(first, SHARED)
    run(second, SHARED, space=replace(SPACE, draft_length=(2, 3, 4)))
    assert max(load.concurrency for _, load in first.runs) > 1
    assert max(load.concurrency for _, load in second.runs) == 1
    assert second.clock < 0.87 * first.clock
