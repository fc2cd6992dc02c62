"""Imposed acceptance: random weights accept and hit at the stated rates, and every pass still runs."""

import json
import math
from collections import Counter
from dataclasses import replace

import pytest

from ssd_runtime import Engine, InputError, ModelSource, Placement, Policy, Strategy
from ssd_runtime.speculation.trace import imposed_trace
from ssd_tune.search.passes.predict.replay import Replayer
from support.decoding import AR, exactly, ids, under
from support.sketches import TINY_CONFIG

DRAFT = ModelSource("draft", weights="random", config_json=json.dumps(TINY_CONFIG))
TARGET = ModelSource("target", None, False, "random", json.dumps(TINY_CONFIG | {"hidden_size": 128}), 0.8)
PROMPTS = [[n, 7, 9] for n in range(4)]
STRATEGIES = [
    Strategy("sd", 4),
    Strategy("sd", 2, acceptance="rejection"),
    Strategy("ssd", 4, fan_out_budget=2),
    Strategy("ssd", 2, "uniform", 12, acceptance="rejection"),
]


@pytest.fixture(scope="module")
def imposed():
    with Engine.from_models(TARGET, DRAFT, max_batch=4, draft_timeout=120) as engine:
        yield engine


def is_near(count, trials, rate):
    return abs(count / trials - rate) < 3.5 * math.sqrt(rate * (1 - rate) / trials)


def check_rates(outputs, strategy, seed):
    """The rates are the stated ones, and the counts are exactly those that replay gives."""
    rounds = [each for output in outputs for each in output.stats.history]
    accepted, refused = sum(r.accepted for r in rounds), sum(r.accepted < r.drafted for r in rounds)
    hits = Counter(each.hit for each in rounds)
    assert is_near(accepted, accepted + refused, 0.8)
    if strategy.branches:
        assert is_near(hits[True], hits[True] + hits[False], 1 - 0.9 * strategy.branches**-0.7)
    traces = [imposed_trace(each.prompt_token_ids, seed, len(each.token_ids), 0.8) for each in outputs]
    found = Replayer(traces).replay(strategy)
    assert (len(rounds), accepted, hits[True]) == (found.rounds, found.accepted, found.cache_hits)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda each: each.label)
def test_the_rates_are_the_stated_ones_alone_and_in_a_batch(imposed, strategy):
    params = exactly(200, temperature=1, seed=-(2**40))
    together = under(imposed, strategy).generate(PROMPTS, params)
    alone = [imposed.generate(prompt, params)[0] for prompt in PROMPTS]
    for outputs in (together, alone):
        check_rates(outputs, strategy, params.seed)
    luck = {tuple(each.accepted for each in output.stats.history) for output in together}
    assert len(luck) == len(PROMPTS)  # one seed and one length must not make a batch miss as one
    assert imposed.status().free_pages == imposed.status().pages


def test_the_rates_hold_on_two_ranks():
    placement = Placement(ranks=2, draft="cpu", draft_cores=1)
    with Engine.from_models(TARGET, DRAFT, placement=placement, max_batch=4, draft_timeout=120) as engine:
        for strategy in (STRATEGIES[0], STRATEGIES[3]):
            outputs = under(engine, strategy).generate(PROMPTS, exactly(80, temperature=1, seed=3))
            check_rates(outputs, strategy, 3)


@pytest.mark.parametrize(("acceptance", "rounds"), [(0, 20), (1, 5)])
def test_the_extremes_with_a_shared_draft(acceptance, rounds):
    target = replace(TARGET, acceptance=acceptance)
    with Engine.from_models(target, DRAFT, mode="sd", draft_length=3, max_batch=1) as engine:
        assert engine.generate(PROMPTS[0], exactly(21))[0].stats.rounds == rounds


def test_every_pass_runs_and_only_a_miss_drafts_again(imposed):
    with under(imposed, STRATEGIES[2]).timeline() as spans:
        stats = imposed.generate(PROMPTS[0], exactly(100, seed=0))[0].stats
    names = Counter(span.name for span in spans)
    assert names["verify"] == names["branches"] == stats.rounds
    assert names["miss"] == stats.cache_lookups - stats.cache_hits > 0


def test_the_kv_is_that_of_the_tokens_that_were_kept(imposed):
    (output,) = under(imposed, STRATEGIES[2]).generate(PROMPTS[0], exactly(100, seed=0))
    text, params = PROMPTS[0] + output.token_ids, exactly(5, logprobs=2)
    imposed.reconfigure(Policy.always(AR))
    (cached,) = imposed.generate(text, params)
    (afresh,) = under(imposed, AR).generate(text, params)
    assert cached.stats.cached_tokens > 90 and not afresh.stats.cached_tokens
    assert (ids([cached]), cached.logprobs) == (ids([afresh]), afresh.logprobs)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (lambda: replace(TARGET, acceptance=1.2), "at least 0 and at most 1"),
        (lambda: replace(TARGET, acceptance=math.nan), "at least 0 and at most 1"),
        (lambda: ModelSource("real", acceptance=0.8), "weights=random"),
        (lambda: Engine.from_models(TARGET, TARGET), "the target that accepts"),
        (lambda: Engine.from_models(TARGET, DRAFT, fallback="ngram"), "draft model alone"),
    ],
)
def test_refusals(start, message):
    with pytest.raises(InputError, match=message):
        start()
