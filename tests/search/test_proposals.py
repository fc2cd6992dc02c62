"""What a search plans, selects and freezes where proposals vary in size."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from ssd_runtime.hardware.defaults import assign_spec, spec_needs
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import Tiles
from ssd_runtime.speculation.trace import DraftTrace
from ssd_tune.measure import Interval, Speed
from ssd_tune.plan import Demand
from ssd_tune.plan.hardware import HardwareSettings
from ssd_tune.search.candidates import Candidate, CandidateConfig
from ssd_tune.search.objective import Score
from ssd_tune.search.passes.confirm.selection import Selector
from ssd_tune.search.passes.freeze.config import _tuned_acceptance, spec_of
from ssd_tune.search.passes.freeze.verdict import verdict
from ssd_tune.search.passes.optimize.findings import Findings
from ssd_tune.search.passes.optimize.trials import Trials
from ssd_tune.search.passes.plan.deployments import plan_deployments
from ssd_tune.search.passes.predict import Predictor
from ssd_tune.search.passes.trace import Trace, Tracer
from ssd_tune.search.study.history import TrialResult
from ssd_tune.search.study.studies import ScoredTrial
from ssd_tune.settings import ModelSettings, load_group
from support.simulation import SimulatedRunner, make_search
from support.simulation.host import Noise
from support.simulation.search import default_space
from support.simulation.small import SHARED, SMALL_SPACE, claim, run, small_machine, small_search, winner_of

AR, CHAIN = Strategy("ar"), Strategy("sd", 4)
TREE, LOOKUP = Strategy("sd", 6, tree_nodes=15), Strategy("sd", 8, proposer="lookup")
UNTUNED = SimpleNamespace(findings=SimpleNamespace(tiles_of=lambda *_: Tiles()))


def config_of(deployment, *strategies):
    candidates = (Candidate(deployment, each, 4**at, "default") for at, each in enumerate(strategies))
    return CandidateConfig(deployment, "default", tuple(candidates))


@pytest.fixture(scope="module")
def planned():
    """`planned(gib, space)` gives one GPU of that size, and its deployment of an 8B with its draft."""
    model = load_group(ModelSettings, "model", "llama3-8b").for_planning()

    def plan(gib, space, concurrency=1):
        machine = HardwareSettings(gpu="H100", gpus=1, gpu_memory_gib=gib, cores=8, memory_gib=64).machine()
        space = replace(space, int8_draft=(False,), draft_placement=("shared",))
        return machine, plan_deployments(model, machine, Demand(concurrency=concurrency), space, True)[0]

    return plan


@pytest.mark.parametrize(("gib", "all_fit"), [(24, True), (22, False)])
def test_trees_get_room_but_cost_no_other_winner_its_placement_or_its_pool(planned, gib, all_fit):
    space = default_space()
    (machine, ours), (_, chains) = planned(gib, space), planned(gib, space.with_fixed_chains())
    assert ours.draft and ours.spec.capacity.kv_pages < chains.spec.capacity.kv_pages
    for strategy in (AR, CHAIN, LOOKUP):
        assert spec_of(config_of(ours, strategy), UNTUNED).capacity == chains.spec.capacity
    trees = [Strategy("sd", 16, tree_nodes=each) for each in space.tree_nodes if each]
    assert any(map(ours.can_run, trees)) and all(map(ours.can_run, trees)) == all_fit
    for tree in filter(ours.can_run, trees):
        spec = spec_of(config_of(ours, tree), UNTUNED)
        assign_spec(spec, machine).require_room(spec_needs(spec), spec.capacity.kv_pages)


def test_a_label_names_only_the_strategies_that_max_batch_reaches(planned):
    config = config_of(planned(24, default_space())[1], CHAIN, AR)
    assert [config.scheduled(each).label for each in (2, 3)] == ["SD K=4", "SD K=4; AR from batch 3"]


def test_trees_do_not_take_the_pages_that_a_high_concurrency_needs(planned):
    (_, alone), (_, crowded) = (planned(24, default_space(), concurrency=each) for each in (1, 8))
    assert alone.spec.capacity.kv_pages < 0.9 * alone.full_kv_pages <= crowded.spec.capacity.kv_pages
    assert alone.most_tree_nodes > crowded.most_tree_nodes


def test_only_a_policy_that_uses_the_draft_is_frozen_with_it():
    alone, mixed = (spec_of(config_of(SHARED, LOOKUP, each), UNTUNED) for each in (AR, TREE))
    assert (alone.draft, alone.placement.draft, alone.policy.at(1)) == (None, "none", LOOKUP)
    assert (mixed.draft, mixed.policy.at(1), mixed.policy.at(4)) == (SHARED.spec.draft, LOOKUP, TREE)


@pytest.mark.parametrize(("tree_speed", "winner"), [(90, CHAIN), (100.5, CHAIN), (110, TREE)])
def test_a_tree_must_beat_the_best_fixed_chain_by_more_than_a_tie(tree_speed, winner):
    speeds = {AR: 50, Strategy("sd", 2): 80, CHAIN: 100, TREE: tree_speed, LOOKUP: 60}
    candidates = [Candidate(SHARED, each, 1, "default") for each in speeds]
    selector = Selector(candidates, lambda each: Score(speed=speeds[each.strategy], excess=0.0))
    assert selector.best_chain().policy == Policy.always(CHAIN)
    assert selector.winner().policy == Policy.always(winner)


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ({TREE: 0.9, AR: None}, 0.9),
        ({TREE: 0.84, CHAIN: 0.8}, 0.82),
        ({TREE: 0.95, CHAIN: 0.7}, None),
        ({LOOKUP: 0.8, CHAIN: 0.8}, None),
        ({LOOKUP: 0.5}, None),
    ],
)
def test_drift_is_judged_only_against_a_rate_that_holds_for_the_whole_policy(rates, expected):
    winner = config_of(SHARED, *rates)
    speeds = {c: Speed(1, 1, Interval(1), 1, acceptance=rates[c.strategy]) for c in winner.candidates}
    findings = SimpleNamespace(predictor=SimpleNamespace(drafts={SHARED.draft: object()}))
    ranking = SimpleNamespace(roles={"winner": winner}, speeds=speeds)
    assert _tuned_acceptance(SimpleNamespace(findings=findings, ranking=ranking)) == expected


def test_a_cached_trace_from_before_lookup_is_not_used():
    problem, resources = small_search()
    key = [problem.trace_keys[SHARED.draft], SHARED.spec.numerics]
    resources.cache.put(
        "trace", key, {"length": 8, "outputs": {0: DraftTrace([0] * 8, [[0.0]] * 8, [0] * 8)}}
    )
    trace = Tracer(problem, resources, SHARED).cover(Trace(8), [SHARED], [0])
    assert len(trace.drafts[SHARED.draft][0].match_lengths) == 8


VARYING = replace(
    SMALL_SPACE, mode=("sd",), draft_length=(4, 6), proposer=("model", "lookup"), tree_nodes=(0, 15)
)


def test_a_tree_wins_where_rows_are_cheap_and_the_best_chain_is_timed_beside_it():
    machine = small_machine("wide-cpu")
    shared, timing = next(iter(machine.timings.items()))
    flat = {name: replace(getattr(timing, name), row_weight=0.02, _known={}) for name in ("target", "draft")}
    found = run(
        replace(machine, timings={shared: replace(timing, **flat)}), space=VARYING, seconds=60, prompts=24
    )
    ranking = found.measured.ranking
    (winner,), (chain,) = (ranking.roles[role].candidates for role in ("winner", "chain"))
    assert winner.strategy.is_tree and not chain.strategy.varies
    truth = found.true_speed(winner) / found.true_speed(chain)
    assert truth > 1.1 and ranking.over_chain[winner].value == pytest.approx(truth, rel=0.06)
    gain = ranking.over_chain[winner].text(2, "×")
    assert f"16.0 rows. That is {gain} the best fixed chain, {chain.strategy.label}." in verdict(
        found.measured
    )


def test_lookup_wins_on_the_targets_devices_where_the_draft_is_too_slow():
    found = run(small_machine(draft_slowness=16), space=VARYING, seconds=300)
    winner, (interval, truth) = winner_of(found), claim(found)
    assert (winner.policy.at(1).proposer, winner.placement, winner.draft) == (
        "lookup",
        SHARED.ar_placement,
        None,
    )
    assert interval.low < truth < interval.high


def test_short_trials_are_corrected_for_the_sizes_that_they_happened_to_meet():
    runner = SimulatedRunner(replace(small_machine(), noise=Noise()))
    problem, resources = make_search(runner, deployments=[SHARED], space=SMALL_SPACE)
    trials = Trials(Findings(Predictor(problem)), resources, held_out=False)
    trials.load(SHARED)
    trials.trace(SHARED, 20)
    candidate = Candidate(SHARED, Strategy("sd", 12, proposer="both", min_confidence=0.3), 1, "default")
    for each in (Strategy("ar"), Strategy("sd", 4), Strategy("sd", 12)):
        trials.sweep([replace(candidate, strategy=each)], {}, math.inf)
    for number in range(12):
        sample = runner.run(candidate, replace(problem.prompts.load([number], 60), rounds=4))
        resources.studies.add(candidate, ScoredTrial(TrialResult.of(candidate).timed(sample)))
    trials.refit()
    predictor = trials.findings.predictor
    results = predictor.trials[candidate.work]
    corrected = np.std(np.log([predictor.trial_speed(candidate, each) for each in results]))
    assert corrected < np.std(np.log([each.seconds_per_round for each in results])) / 3
