"""The search's judgement, on simulated machines whose true speeds are known.

`python -m benchmarks.tuner simulate` asks the first tests' questions of 200 seeds.
"""

from dataclasses import replace
from statistics import median
from unittest.mock import Mock

import optuna
import pytest

from ssd_runtime.placement import Placement
from ssd_runtime.policy import Strategy
from ssd_tune.cache import PassCache
from ssd_tune.search.candidates import Candidate
from ssd_tune.search.passes.freeze import config
from ssd_tune.search.passes.freeze.summary import contenders, cost_model_error, importances, trial_records
from ssd_tune.search.passes.freeze.verdict import verdict
from ssd_tune.search.passes.optimize import optimize
from support.simulation import MACHINES, SimulatedRunner, chain_space, make_search, simulate
from support.simulation.small import SHARED, SMALL_SPACE, SPLIT, claim, run, small_machine, winner_of


def regret(found):
    return 1 - found.true_speed(winner_of(found).candidates[0]) / found.truth.optimum()[1]


def test_on_a_noisy_cpu_the_interval_mostly_holds_and_the_winner_is_the_optimum():
    searches = [simulate("noisy-cpu", seed, space=chain_space()) for seed in range(10)]
    claims = list(map(claim, searches))
    assert sum(interval.low < truth < interval.high for interval, truth in claims) >= 8
    assert median(interval.high / interval.value for interval, _ in claims) < 1.12
    assert sum(regret(found) <= 0.02 for found in searches) >= 8 and max(map(regret, searches)) <= 0.05
    assert sum(found.measured.ranking.confirmed for found in searches) >= 8
    assert median(cost_model_error(found.measured) for found in searches) <= 0.12
    assert max(found.runner.clock for found in searches) <= 1.05 * 300


@pytest.mark.parametrize("machine", ["wide-cpu", "8xh100"])
def test_where_ssd_wins_it_is_found_and_its_speedup_is_bounded(machine):
    found = simulate(machine, space=chain_space())
    measured, (interval, truth) = found.measured, claim(found)
    assert measured.ranking.confirmed and winner_of(found).mode == "ssd" and regret(found) <= 0.03
    assert interval.value == pytest.approx(truth, rel=0.06) and interval.high < 1.07 * interval.value
    assert found.runner.clock <= 1.05 * MACHINES[machine](0).budget
    assert {"ar", "sd", "ssd", "winner"} <= {each.role for each in contenders(measured)}


def test_each_figure_has_its_counts_and_the_verdicts_times_add_up():
    measured = run().measured
    rows = {each.role: each.results[0] for each in contenders(measured)}
    assert (rows["sd"].shared_with, rows["winner"].shared_with) == (None, "sd")
    for speed in (each.speed for each in rows.values()):
        assert min(speed.prompts, speed.tokens, speed.rounds) > 0
        assert speed.tokens_per_round / speed.seconds_per_round.value == pytest.approx(
            speed.tokens_per_second.value
        )
    speed, text = rows["winner"].speed, verdict(measured)
    assert f"{speed.tokens_per_round:.2f} tokens in {1000 * speed.seconds_per_round.value:.3g} ms" in text
    assert "leaves the target 1 core in place of 2 cores" in text and rows["winner"].wall_clock.agrees


@pytest.mark.parametrize(
    "slowness", [lambda t: 1 + t / 300, lambda t: 2 - t / 300], ids=["slowing", "quickening"]
)
@pytest.mark.parametrize("machine", ["noisy-cpu", "wide-cpu"])
def test_a_slow_drift_crowns_no_wrong_winner_and_bends_no_speedup(machine, slowness):
    found = run(small_machine(machine), slowness=slowness, seconds=300)
    interval, truth = claim(found)
    winner = winner_of(found).candidates[0]
    by_prompts = found.measured.ranking.speeds[winner].tokens_per_round / found.truth.tokens_per_round(winner)
    assert regret(found) <= 0.03 and interval.value / by_prompts == pytest.approx(truth, rel=0.05)


@pytest.mark.parametrize("concurrency", [(1,), (1, 8)])
@pytest.mark.parametrize(
    "slowness",
    [
        lambda t: 3.0,
        lambda t: 1 + 2 * (t > 100),
        lambda t: 1 + 2 * (t % 40 > 20),
        lambda t: 3 ** (t > 270),
    ],
    ids=["throughout", "from a third", "on and off", "at the end"],
)
def test_the_budget_holds_on_a_contended_host(slowness, concurrency):
    found = run(slowness=slowness, seconds=300, concurrency=concurrency)
    assert found.runner.clock <= 1.05 * 300 and len(winner_of(found).candidates) == len(concurrency)
    interval, truth = claim(found)
    assert not found.measured.ranking.confirmed or 0.9 * interval.low < truth < 1.1 * interval.high


def test_a_budget_that_the_load_uses_up_still_gives_a_result():
    found = run(seconds=5, concurrency=(1, 2))
    assert winner_of(found).candidates[0].strategy.mode == "sd" and not found.measured.ranking.confirmed
    assert len(found.measured.history.results) <= 8


def test_the_search_ends_early_when_nothing_is_left_to_learn():
    found = run(seconds=3600, prompts=24)
    assert found.measured.ranking.confirmed and regret(found) <= 0.02 and found.runner.clock < 1800


def test_ar_wins_where_the_draft_is_too_slow():
    found = run(small_machine(draft_slowness=16), seconds=300)
    winner = winner_of(found)
    assert (winner.label, winner.placement, winner.draft) == ("AR", Placement("cpu", 1, 2), None)
    assert verdict(found.measured).startswith("AR wins on 2 cores")


def test_the_better_of_two_drafts_wins_and_the_target_answers_once():
    found = run(small_machine(drafts=("poor", "draft")))
    assert winner_of(found).draft == "draft (int8)"
    answered = [each for _, load in found.runner.runs if load.concurrency > 1 for each in load.seeds]
    assert len(set(answered)) == len(answered) > 0


def test_each_concurrency_gets_its_own_entry():
    found = run(seconds=900, concurrency=(1, 4, 16))
    winner = winner_of(found)
    assert winner.policy.at(1).lookahead > winner.policy.at(4).lookahead >= winner.policy.at(16).lookahead
    for candidate in winner.candidates:
        assert winner.policy.at(candidate.concurrency) == candidate.strategy
        assert found.true_speed(candidate) >= 0.97 * found.truth.optimum(candidate.concurrency)[1]


def test_deployments_that_cannot_be_loaded_together_are_loaded_seldom():
    found = run(small_machine("wide-cpu", memory=0.7), seconds=300)
    assert found.measured.ranking.confirmed and regret(found) <= 0.03
    assert max(found.runner.loads.values()) <= 2


def test_the_search_never_sees_a_held_out_prompt():
    runner = SimulatedRunner(small_machine())
    problem, resources = make_search(runner, seconds=120, space=SMALL_SPACE)
    optimize(problem, resources)
    seen = [prompt for _, load in runner.runs for prompt in load.prompts]
    assert seen and not any(prompt in problem.prompts.held_out for prompt in seen)


def test_tiles_are_tuned_for_the_leaders_rows_and_their_gain_is_bounded_or_none():
    space = replace(SMALL_SPACE, tiles=("tuned", "default"))
    gains = []
    for seed in range(4):
        found = run(small_machine(seed=seed), space=space, seconds=300)
        winner, ranking = winner_of(found), found.measured.ranking
        (candidate,) = winner.candidates
        assert candidate.rows in {
            each.rows for each in found.measured.findings.tiles[winner.deployment].gains
        }
        truth = found.true_speed(candidate) / found.true_speed(replace(candidate, tiles="default"))
        assert (ranking.tile_gains == ()) == (winner.tiles == "default")
        assert all(abs(each.value - truth) < each.high - each.low for each in ranking.tile_gains)
        gains += ranking.tile_gains
    assert gains


@pytest.mark.parametrize("kind", ["crashed", "hung", "out_of_memory"])
def test_a_failed_trial_costs_only_itself_and_is_never_tried_again(kind):
    def fault(what):
        return kind if isinstance(what, Candidate) and what.strategy.lookahead == 5 else None

    storage, runs = optuna.storages.InMemoryStorage(), []
    for _ in range(2):  # the second run resumes
        found = run(deployments=[SHARED], storage=storage, fault=fault)
        assert found.measured.ranking.confirmed and winner_of(found).mode == "sd"
        runs += found.runner.runs
    assert [candidate.strategy.lookahead for candidate, _ in runs].count(5) == 1
    failures = [(each.state, each.cause) for each in trial_records(found.measured) if each.cause]
    assert failures == [(kind, "A planted fault.")]
    study = optuna.load_study(study_name=None, storage=storage)
    assert [trial.constraints["failed"] for trial in study.trials].count(1) == 1
    assert [trial.system_attrs["constraints"][0] for trial in study.trials].count(1) == 1  # for the dashboard


def test_the_stored_study_tells_what_was_timed_and_runs_a_queued_trial():
    storage, runner = optuna.storages.InMemoryStorage(), SimulatedRunner(small_machine())
    make_search(runner, storage=storage, space=SMALL_SPACE)
    study = optuna.load_study(study_name=None, storage=storage)
    study.enqueue_trial({"mode": "sd", "draft_length": 1, "placement": SHARED.name})
    found = run(storage=storage)
    results = found.measured.history.results
    assert results[0].strategy == Strategy("sd", 1)
    for trial, result in zip(study.trials, results, strict=True):
        assert (trial.params["mode"], trial.params["placement"]) == (result.strategy.mode, result.site)
        assert trial.params.get("draft_length", 0) == result.strategy.lookahead
    best = results[study.best_trial.number].candidate(SHARED)
    assert found.true_speed(best) > 0.9 * found.truth.optimum()[1]
    shares = importances(found.measured)
    assert sum(shares.values()) == pytest.approx(1) and next(iter(shares)) == "mode"


@pytest.mark.parametrize("stray", [{"draft_length": 40}, {"placement": "9 cores"}, {"draft_lenght": 2}])
def test_a_queued_trial_outside_the_space_is_skipped_by_name(stray):
    storage = optuna.storages.InMemoryStorage()
    make_search(SimulatedRunner(small_machine()), storage=storage, space=SMALL_SPACE)
    study = optuna.load_study(study_name=None, storage=storage)
    study.enqueue_trial({"mode": "sd", **stray})
    measured, ((name, value),) = run(storage=storage).measured, stray.items()
    warning = f"The queued trial 0 was skipped: {name}={value!r} is not in the search space."
    assert warning in measured.findings.warnings and study.trials[0].state.name == "PRUNED"
    assert measured.ranking.confirmed and not measured.history.failures


def test_the_frozen_file_gets_the_fast_paths_that_its_winner_ran_with(monkeypatch):
    plain_run = SimulatedRunner.run

    def with_paths(self, candidate, load):
        return replace(plain_run(self, candidate, load), fast_paths=(candidate.deployment.name,))

    monkeypatch.setattr(SimulatedRunner, "run", with_paths)
    monkeypatch.setattr(config, "freeze", lambda *_, fast_paths, **__: fast_paths)
    found = run()
    assert config.frozen_config(found.measured, Mock(), None) == (winner_of(found).deployment.name,)


def test_a_deployment_that_cannot_load_is_left_alone():
    found = run(fault=lambda what: "out_of_memory" if what == SPLIT else None)
    assert found.runner.loads[SPLIT] == 1
    assert "SSD was not measured: its trials failed" in verdict(found.measured)


def test_a_winner_that_dies_on_the_longest_request_is_replaced(monkeypatch):
    plain_run = SimulatedRunner.run

    def dying(self, candidate, load):
        is_longest = not load.seeds and not load.ignore_eos
        self.fault = lambda what: is_longest and what == candidate and what.strategy.lookahead and "crashed"
        return plain_run(self, candidate, load)

    monkeypatch.setattr(SimulatedRunner, "run", dying)
    found = run(deployments=[SHARED], space=replace(SMALL_SPACE, draft_length=(4, 5)), seconds=600)
    assert winner_of(found).label == "AR"


def test_disturbed_trials_count_for_little_and_lasting_disturbance_confirms_nothing():
    def burst(seconds):
        return seconds % 60 > 45

    found = run(
        slowness=lambda t: 1 + 3 * burst(t), disturbance=lambda t: burst(t) and "a job ran", seconds=300
    )
    assert found.measured.ranking.confirmed and regret(found) <= 0.03
    assert any("a job ran. Those count for a tenth" in each for each in found.measured.findings.warnings)
    measured = run(disturbance=lambda t: "a job ran").measured
    assert not measured.ranking.confirmed and any("idle machine" in e for e in measured.findings.warnings)


def test_the_wall_clock_overrules_short_trials_that_flatter_a_candidate(monkeypatch):
    plain_run = SimulatedRunner.run

    def throttled(self, candidate, load):
        self.slowness = lambda _: 1.4 if candidate.strategy.lookahead and not load.rounds else 1
        return plain_run(self, candidate, load)

    monkeypatch.setattr(SimulatedRunner, "run", throttled)
    found = run(deployments=[SHARED], seconds=300, space=replace(SMALL_SPACE, draft_length=(4,)))
    interval, unthrottled = claim(found)
    assert interval.low < unthrottled / 1.4 < interval.high < unthrottled
    assert not contenders(found.measured)[-1].results[0].wall_clock.agrees
    assert any("Whole requests disagreed" in each for each in found.measured.findings.warnings)


@pytest.mark.parametrize(
    ("sum_order", "gap", "expected"),
    [
        (lambda candidate: "fixed", 0.001, "diverged"),
        (lambda candidate: candidate.strategy.mode, 0.001, "near_tie"),
        (lambda candidate: None, 2.0, "beyond_near_tie"),
    ],
)
def test_outputs_are_compared_with_ars(sum_order, gap, expected):
    found = run(
        deployments=[SHARED], corrupt=lambda each: each.strategy.mode == "sd", gap=gap, sum_order=sum_order
    )
    outputs = found.measured.ranking.outputs
    assert (outputs["ar"], outputs["sd"]) == ("equal", expected)


def test_a_second_search_reuses_the_trace(tmp_path):
    first, second = (run(deployments=[SHARED], cache=PassCache(tmp_path), prompts=24) for _ in range(2))
    answered = [
        {each for _, load in found.runner.runs if load.concurrency > 1 for each in load.seeds}
        for found in (first, second)
    ]
    assert 0 in answered[0] and answered[0] & answered[1] <= set(range(18, 24))  # held out, to compare with


def test_a_cached_trace_confirms_no_winner_whose_output_was_not_compared(tmp_path):
    settings = {"deployments": [SHARED], "cache": PassCache(tmp_path), "prompts": 24}
    run(**settings, seconds=900)
    rankings = [run(**settings, seconds=seconds).measured.ranking for seconds in (30, 45, 60, 90)]
    assert all(each.outputs["winner"] == "equal" for each in rankings if each.confirmed)
    assert rankings[-1].confirmed


def test_a_new_draft_does_not_wait_for_all_that_the_cache_holds_of_another(tmp_path):
    run(deployments=[SHARED], cache=PassCache(tmp_path), seconds=1500)
    found = run(small_machine(drafts=("draft", "poor")), cache=PassCache(tmp_path), seconds=200)
    assert found.runner.clock <= 1.05 * 200 and winner_of(found).draft == "draft (int8)"


def test_the_wall_clock_overrules_a_trace_that_flatters_the_draft(monkeypatch):
    plain_trace, machine = SimulatedRunner.trace, small_machine(drafts=("poor", "draft"))
    poor, good = machine.deployments[:2]
    monkeypatch.setattr(SimulatedRunner, "trace", lambda self, _, *rest: plain_trace(self, good, *rest))
    found = run(machine, deployments=[poor], seconds=600, space=replace(SMALL_SPACE, draft_length=(4,)))
    interval, truth = claim(found)
    assert not contenders(found.measured)[-1].results[0].wall_clock.agrees
    assert interval.value == pytest.approx(truth, rel=0.2)


def interrupt_at(second):
    pending = [KeyboardInterrupt]

    def slowness(seconds):
        if seconds > second and pending:
            raise pending.pop()
        return 1.0

    return slowness


@pytest.mark.parametrize("second", [70, 230, 285], ids=["searching", "confirming", "running requests"])
def test_an_interrupt_keeps_every_finished_trial_and_leaves_the_leader_unconfirmed(second):
    found = run(slowness=interrupt_at(second), seconds=300)
    measured, trials = found.measured, [load for _, load in found.runner.runs[:-1] if load.rounds]
    assert measured.findings.interrupted and not measured.ranking.confirmed
    assert winner_of(found).mode == "sd" and "leads, unconfirmed" in verdict(measured)
    assert sum(not each.whole for each in measured.history.results) >= len(trials) > 0


def test_an_interrupted_search_warns_of_disturbed_trials_too():
    warnings = run(slowness=interrupt_at(70), disturbance=lambda t: "a job ran").measured.findings.warnings
    assert any("trials a job ran" in each for each in warnings)


def test_an_interrupt_never_freezes_a_deployment_that_has_stopped_loading():
    storage, machine = optuna.storages.InMemoryStorage(), small_machine("wide-cpu")
    shared, split = machine.deployments
    assert winner_of(run(machine, storage=storage)).deployment == split
    found = run(
        machine, storage=storage, fault=lambda it: it == split and "crashed", slowness=interrupt_at(100)
    )
    assert found.measured.history.cannot_load(split) and winner_of(found).deployment == shared
