"""The simulator that the search is judged on must agree with itself, and behave as the runtime does."""

from dataclasses import replace
from statistics import fmean, pstdev

import pytest

from ssd_runtime.policy import Strategy
from ssd_tune.measure import Load
from ssd_tune.search.candidates import Candidate
from ssd_tune.search.runner import TileJob
from support.simulation import MACHINES, SimulatedRunner, chain_space, make_search, simulate, truth_of
from support.simulation.host import Noise
from support.simulation.text import PROMPT_LENGTHS, TEXTS, sample_prompts

POPULATION = [[text] * length for text, length in enumerate(PROMPT_LENGTHS.tolist())]
PROMPTS = sample_prompts(12, 0)
AR, SD, SSD = Strategy("ar"), Strategy("sd", 5), Strategy("ssd", 5, "adaptive", 24)


def opened(name="wide-cpu", quiet=True, **settings):
    machine = MACHINES[name](0)
    runner = SimulatedRunner(replace(machine, noise=Noise()) if quiet else machine)
    problem, _ = make_search(runner, **settings)
    return (
        runner,
        truth_of(runner, problem),
        next(each for each in problem.deployments if "ssd" in each.modes),
    )


@pytest.mark.parametrize(
    ("strategy", "concurrency", "quiet"),
    [
        (AR, 1, False),
        (SD, 1, False),
        (SSD, 1, False),
        (Strategy("ssd", 7, "adaptive", 48, fallback="ngram"), 1, True),
        (Strategy("ssd", 3, "geometric", 6, fallback="ngram"), 1, True),
        (SD, 4, True),
        (SSD, 4, True),
        (Strategy("ssd", 4, proposer="both", tree_nodes=7), 4, True),
    ],
)
def test_the_wall_clock_gives_the_true_speed_in_the_long_run(strategy, concurrency, quiet):
    runner, truth, deployment = opened(quiet=quiet)
    candidate = Candidate(deployment, strategy, concurrency)
    prompts = [POPULATION[index * 173 % TEXTS] for index in range(TEXTS)]
    sample = runner.run(candidate, Load(prompts, 128, concurrency))
    assert sample.tokens_per_second == pytest.approx(truth.speed(candidate), rel=0.01)


def test_tokens_per_round_vary_by_prompt_and_adaptive_hits_most():
    runner, _, deployment = opened()

    def run(strategy, prompts):
        return runner.run(Candidate(deployment, strategy, 1), Load(prompts, 128))

    samples = [run(SD, [prompt]) for prompt in POPULATION[::3]]
    per_round = [each.decode_tokens / each.rounds for each in samples]
    assert fmean(per_round) == pytest.approx(3.6, abs=0.15)
    assert pstdev(per_round) / fmean(per_round) == pytest.approx(0.22, abs=0.03)
    hits = [run(replace(SSD, fan_out=rule), POPULATION[::6]).cache_hits for rule in ("adaptive", "uniform")]
    assert hits[0] > 1.02 * hits[1]


def test_the_text_depends_on_prompt_and_seed_alone_and_the_trace_gives_its_rounds():
    runner, _, deployment = opened()
    load = Load(PROMPTS, 64, 4, temperature=0.7, seed=3)
    plain, drafted = (runner.run(Candidate(deployment, each, 4), load) for each in (AR, SD))
    answers = [each.token_ids for each in plain.requests]
    assert answers == [each.token_ids for each in drafted.requests]
    for seed, is_same in ((5, True), (6, False)):
        alone = runner.run(Candidate(deployment, SSD, 1), Load(PROMPTS[2:3], 64, 1, 0.7, seeds=[seed]))
        assert (alone.requests[0].token_ids == answers[2]) is is_same
    rounds = 0
    for trace in runner.trace(deployment, load, answers):
        assert all(len(each) == 32 and each == sorted(each, reverse=True) for each in trace.top_logprobs)
        position = 1
        while position < len(trace.ranks):
            position += 1 + next((k for k, rank in enumerate(trace.ranks[position:][:5]) if rank), 5)
            rounds += 1
    assert rounds == drafted.rounds


def test_a_load_is_cut_at_its_time_and_cached_prompts_start_sooner():
    runner, _, deployment = opened()
    candidate, load = Candidate(deployment, SD, 1), Load(PROMPTS[:1], 8)
    first, again, cold = (runner.run(candidate, replace(load, cold=each)).requests[0] for each in (0, 0, 1))
    assert 0 < again.first_token_seconds < first.first_token_seconds / 2
    assert cold.first_token_seconds == pytest.approx(first.first_token_seconds)
    cut = runner.run(candidate, Load(PROMPTS, 128, ignore_eos=True, seconds=7))
    assert 7 <= cut.wall_seconds < 8
    assert 1 < len(cut.requests) < len(PROMPTS) and cut.requests[-1].tokens < 128


def test_capture_is_paid_once_and_tiles_help_only_the_rows_that_were_tuned():
    runner, truth, deployment = opened("8xh100")
    runner.load(deployment)

    def overhead(strategy):
        start, sample = runner.now(), runner.run(Candidate(deployment, strategy, 1), Load(PROMPTS[:1], 8))
        return runner.now() - start - sample.wall_seconds

    assert [overhead(each) > 1 for each in (SD, AR, SD, AR)] == [True, True, False, False]
    start = runner.now()
    tuned = runner.tune_tiles(deployment, TileJob(60, [2, 3, 4, 5], [], {}, None))
    assert runner.now() - start < 60.1
    for length in range(1, 9):
        candidate = Candidate(deployment, Strategy("sd", length), 1)
        gain = truth.speed(candidate) / truth.speed(replace(candidate, tiles="default"))
        assert (gain > 1) == any(length + 1 in rows for rows in tuned.named("tuned").target.values())
    assert tuned.named("tuned").target != tuned.named("runner_up").target


@pytest.mark.parametrize(("name", "mode"), [("noisy-cpu", "sd"), ("wide-cpu", "ssd")])
def test_the_optimum_is_the_fastest_of_the_whole_space(name, mode):
    space = replace(chain_space(), draft_length=(2, 5, 7), fan_out_budget=(8, 24), sharpness=(1.0,))
    runner, truth, _ = opened(name, space=space)
    every = [
        Candidate(deployment, space.strategy(point, 0.75, 0.7), 1)
        for deployment in runner.machine.deployments
        for point in space.points()
        if point["mode"] in deployment.modes
    ]
    best, speed = truth.optimum()
    assert (best.strategy.mode, speed) == (mode, max(map(truth.speed, every)))


def test_a_search_runs_on_it():
    found = simulate("noisy-cpu", 0, seconds=200, space=chain_space())
    winner = found.measured.ranking.roles["winner"].candidates[0]
    assert found.true_speed(winner) > 1.5 * found.true_speed(replace(winner, strategy=AR))
