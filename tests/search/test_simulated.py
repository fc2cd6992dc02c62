"""The search's judgement, on a simulated machine whose true speeds are known."""

from collections import Counter
from dataclasses import replace

import optuna
import pytest

from ssd_runtime.placement import Placement
from ssd_tune.search.candidates import Candidate
from ssd_tune.search.passes.freeze.summary import contenders, cost_model_error, trial_records
from ssd_tune.search.passes.freeze.verdict import verdict
from ssd_tune.search.passes.optimize import optimize
from support.simulated_runner import (
    SHARED,
    SPACE,
    SPLIT,
    SimulatedRunner,
    every_candidate,
    make_deployment,
    make_search,
    simulate,
)

SSD_WINS = {"stream": {1: 0.1, 2: 0.1}, "row": {1: 0.012, 2: 0.012}, "draft_stream": 0.01}


def run(runner, *deployments, **settings):
    measured = simulate(runner, deployments or (SHARED, SPLIT), **settings)
    return measured, measured.ranking


def regret(runner, ranking, deployments=(SHARED, SPLIT)):
    (candidate,) = ranking.roles["winner"].candidates
    return 1 - runner.true_speed(candidate) / max(map(runner.true_speed, every_candidate(deployments)))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("machine", "mode"), [({}, "sd"), (SSD_WINS, "ssd")])
def test_finds_the_optimum_through_noise_within_its_budget(machine, mode, seed):
    runner = SimulatedRunner(seed=seed, **machine)
    measured, ranking = run(runner)
    assert ranking.confirmed and ranking.roles["winner"].mode == mode
    assert regret(runner, ranking) <= 0.03
    assert 0.9 * 300 <= runner.clock <= 1.05 * 300
    assert set(runner.loads.values()) == {1}
    assert cost_model_error(trial_records(measured)) <= 0.1
    (winner,), (plain,) = ranking.roles["winner"].candidates, ranking.roles["ar"].candidates
    true_speedup = runner.true_speed(winner) / runner.true_speed(plain)
    assert ranking.speedups[winner].value == pytest.approx(true_speedup, rel=0.1)
    assert ranking.speedups[winner].low < ranking.speedups[winner].value < ranking.speedups[winner].high
    assert [each.role for each in contenders(measured)] == [
        *("ar", "sd", "ssd", "hand_set_ssd", "winner_default_tiles", "winner")
    ]
    why = "SSD hides" if mode == "ssd" else "leaves the target 1 core in place of 2 cores"
    assert why in verdict(measured)


@pytest.mark.parametrize(
    "slowness", [lambda t: 1 + t / 300, lambda t: 2 - t / 300], ids=["slowing", "quickening"]
)
@pytest.mark.parametrize("machine", [{"stream": {1: 0.075, 2: 0.06}, "row": {1: 0.012, 2: 0.008}}, SSD_WINS])
def test_a_slow_drift_crowns_no_wrong_winner(machine, slowness):
    runner = SimulatedRunner(noise=0.02, slowness=slowness, **machine)
    assert regret(runner, run(runner)[1]) <= 0.03


def test_ar_wins_where_the_draft_is_useless():
    measured, ranking = run(SimulatedRunner(acceptance={"draft": 0.02}), seconds=150)
    winner = ranking.roles["winner"]
    assert (winner.label, winner.placement, winner.draft) == ("AR", Placement("cpu", 1, 2), None)
    assert verdict(measured).startswith("AR wins on 2 cores")


def test_the_better_of_two_drafts_wins_and_the_target_answers_once():
    deployments = [make_deployment(SHARED.placement, name) for name in ("poor", "good")]
    runner = SimulatedRunner(acceptance={"poor": 0.4, "good": 0.8})
    _, ranking = run(runner, *deployments, seconds=200)
    assert ranking.roles["winner"].draft == "good"
    traced = Counter(load.prompts[0][0] for _, load in runner.runs if load.concurrency > 1)
    assert set(traced.values()) == {1}


def test_each_concurrency_gets_its_own_entry():
    runner = SimulatedRunner(noise=0.02)
    _, ranking = run(runner, seconds=900, concurrency=(1, 4, 16))
    winner = ranking.roles["winner"]
    assert (winner.policy.at(1).mode, winner.policy.at(16).mode) == ("sd", "ar")
    for candidate in winner.candidates:
        best = max(map(runner.true_speed, every_candidate([winner.deployment], candidate.concurrency)))
        assert winner.policy.at(candidate.concurrency) == candidate.strategy
        assert runner.true_speed(candidate) >= 0.97 * best


def test_deployments_that_cannot_be_loaded_together_confirm_in_mirrored_blocks():
    deployments = [replace(deployment, memory={"host": 0.7}) for deployment in (SHARED, SPLIT)]
    runner = SimulatedRunner(noise=0.02, **SSD_WINS)
    _, ranking = run(runner, *deployments)
    held_out = [candidate.deployment for candidate, load in runner.runs if 96 <= load.prompts[0][0] < 128]
    blocks = [
        deployment
        for deployment, before in zip(held_out, [None, *held_out], strict=False)
        if deployment != before
    ]
    assert len(blocks) == 3 and blocks[0] == blocks[2]
    assert regret(runner, ranking) <= 0.03


def test_the_search_never_sees_a_held_out_prompt():
    runner = SimulatedRunner()
    optimize(*make_search(runner, seconds=120))
    assert max(prompt[0] for _, load in runner.runs for prompt in load.prompts) < 96


@pytest.mark.parametrize("kind", ["crashed", "hung", "out_of_memory"])
def test_a_failed_trial_costs_only_itself_and_is_never_tried_again(kind):
    def fault(what):
        return kind if isinstance(what, Candidate) and what.strategy.lookahead == 5 else None

    storage, runner = optuna.storages.InMemoryStorage(), SimulatedRunner(fault=fault)
    for _ in range(2):  # the second run resumes
        measured, ranking = run(runner, SHARED, storage=storage, seconds=150)
        assert ranking.confirmed and ranking.roles["winner"].mode == "sd"
    assert [candidate.strategy.lookahead for candidate, _ in runner.runs].count(5) == 1
    assert [(each.state, each.cause) for each in trial_records(measured) if each.cause] == [
        (kind, "A planted fault.")
    ]
    study = optuna.load_study(study_name=None, storage=storage)
    assert [trial.constraints["failed"] for trial in study.trials].count(1) == 1


def test_a_deployment_that_cannot_load_is_left_alone():
    runner = SimulatedRunner(fault=lambda what: "out_of_memory" if what == SPLIT else None)
    measured, _ = run(runner, seconds=150)
    assert runner.loads[SPLIT] == 1
    assert "SSD was not measured: its trials failed" in verdict(measured)


def test_a_winner_that_dies_on_the_longest_request_is_replaced():
    runner = SimulatedRunner()
    runner.fault = lambda what: (
        isinstance(what, Candidate)
        and what.strategy.lookahead
        and runner.runs[-1][1].prompts[0][0] == 200
        and "crashed"
    )
    assert run(runner, SHARED, seconds=150)[1].roles["winner"].label == "AR"


def test_disturbed_rounds_are_left_out_and_lasting_disturbance_confirms_nothing():
    def burst(seconds):
        return 200 < seconds < 215

    runner = SimulatedRunner(
        slowness=lambda t: 1 + 3 * burst(t), disturbance=lambda t: "a job ran" if burst(t) else None
    )
    _, ranking = run(runner)
    assert ranking.confirmed and "left out" in ranking.warnings[0] and regret(runner, ranking) <= 0.03
    _, ranking = run(SimulatedRunner(disturbance=lambda t: "a job ran"), SHARED, seconds=100)
    assert not ranking.confirmed and "a job ran" in ranking.warnings[0]


@pytest.mark.parametrize(
    ("sum_order", "gap", "found"),
    [
        (lambda candidate: "fixed", 0.001, "diverged"),
        (lambda candidate: candidate.strategy.mode, 0.001, "near_tie"),
        (lambda candidate: None, 2.0, "beyond_near_tie"),
    ],
)
def test_outputs_are_compared_with_ars(sum_order, gap, found):
    runner = SimulatedRunner(corrupt=lambda each: each.strategy.mode == "sd", gap=gap, sum_order=sum_order)
    _, ranking = run(runner, SHARED, seconds=100)
    assert (ranking.outputs["ar"], ranking.outputs["sd"]) == ("equal", found)


def test_a_limit_outranks_speed_and_the_nearest_is_named_when_none_is_met():
    machine = {**SSD_WINS, "row": {1: 0.016, 2: 0.004}}  # SSD decodes faster, but reads prompts slower
    _, ranking = run(SimulatedRunner(**machine), seconds=400, kind="goodput", ttft_ms=300)
    winner = ranking.roles["winner"]
    assert winner.deployment == SHARED and ranking.scores[winner.candidates[0]].excess == 0
    measured, ranking = run(SimulatedRunner(**machine), seconds=400, kind="goodput", ttft_ms=90)
    assert verdict(measured).startswith("Nothing meets the limits")
    assert ranking.scores[ranking.roles["winner"].candidates[0]].excess == pytest.approx(1.0)


def test_a_second_search_reuses_the_trace_and_ends_sooner():
    first, second = SimulatedRunner(), SimulatedRunner()
    run(first, SHARED)
    run(second, SHARED, space=replace(SPACE, draft_length=(2, 3, 4)))
    assert max(load.concurrency for _, load in first.runs) > 1
    assert max(load.concurrency for _, load in second.runs) == 1
    assert second.clock < 0.87 * first.clock


@pytest.mark.parametrize("second", [100, 250], ids=["in the trials", "while confirming"])
def test_an_interrupt_leaves_the_trials_leader_unconfirmed(second):
    def slowness(seconds):
        if seconds > second:
            raise KeyboardInterrupt
        return 1.0

    measured, ranking = run(SimulatedRunner(slowness=slowness))
    assert measured.interrupted and not ranking.confirmed and ranking.roles["winner"].mode == "sd"
    assert ("confirm" in measured.pass_seconds) == (second == 250)


def test_an_interrupt_never_freezes_a_deployment_that_has_stopped_loading():
    def fault(what):
        return "crashed" if what == SPLIT and runner.loads[SPLIT] > 1 else None

    def slowness(seconds):
        if runner.loads[SPLIT] > 1:
            raise KeyboardInterrupt
        return 1.0

    runner = SimulatedRunner(fault=fault, slowness=slowness, **SSD_WINS)
    measured, ranking = run(runner, *(replace(each, memory={"host": 0.7}) for each in (SHARED, SPLIT)))
    assert measured.interrupted and measured.history.cannot_load(SPLIT)
    assert ranking.roles["winner"].deployment == SHARED
