"""Replaying a trace against the real runtime."""

import itertools
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from ssd_runtime import Engine, SamplingParams
from ssd_runtime import StructuredOutputsParams as Form
from ssd_runtime.grammar.compiler import GrammarCompiler
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.speculation.draft_model.tracer import DraftTracer
from ssd_runtime.speculation.forest import Forest, likely_outcomes, most_children
from ssd_runtime.speculation.trace import TOP, text_trace
from ssd_tune.measure.prompts import Prompts
from ssd_tune.search.passes.predict.geometric import assumed_trace, fit_geometric
from ssd_tune.search.passes.predict.growth import Growth
from ssd_tune.search.passes.predict.replay import Replayer, is_exact
from support.checkpoints import END, VOCABULARY

PROMPTS = [
    [256, *text] for text in (b"Why is the sky blue?", b"def add(a, b):", b"2 + 2", b"Once upon a time")
]
LENGTHS = (61, 1, 2, 90)


@pytest.fixture(scope="module")
def engine(tiny_target, tiny_draft):
    with Engine.from_models(
        tiny_target, tiny_draft, max_batch=4, max_context=256, draft_timeout=120
    ) as engine:
        yield engine


def trace(engine, **sampling):
    params = [
        SamplingParams(max_tokens=length, seed=index, ignore_eos=index > 0, **sampling)
        for index, length in enumerate(LENGTHS)
    ]
    engine.reconfigure(Policy.always(Strategy("ar")))
    outputs = []
    with closing(DraftTracer(engine.spec, engine.binding.draft)) as tracer:
        for prompt, each, output in zip(PROMPTS, params, engine.generate(PROMPTS, params), strict=True):
            outputs.append(tracer.trace(prompt, output.token_ids, each))
    return params, Replayer(outputs)


@pytest.fixture(scope="module", params=[0.0, 1.0], ids=["greedy", "sampled"])
def traced(request, engine):
    return trace(engine, temperature=request.param)


def run(engine, params, strategy):
    engine.reconfigure(Policy.always(strategy))
    engine.clear_prefix_cache()
    return [output.stats for output in engine.generate(PROMPTS, params)]


def counts(stats):
    names = ("decode_tokens", "rounds", "accepted", "cache_lookups", "cache_hits")
    return tuple(sum(getattr(each, name) for each in stats) for name in names)


def replayed(replayer, strategy):
    found = replayer.replay(strategy)
    return found.tokens, found.rounds, found.accepted, found.cache_lookups, found.cache_hits


def test_rounds_accepted_counts_and_hits_are_exactly_the_runtimes(engine, traced):
    params, replayer = traced
    fixed = itertools.product((1, 3, 6), ("uniform", "geometric"), (2, 11))
    strategies = [Strategy("ar"), Strategy("sd", 1), Strategy("sd", 5), Strategy("ssd", 2, (0, 3, 1))]
    strategies += [Strategy("ssd", *choice) for choice in fixed]
    for strategy in strategies:
        assert is_exact(strategy, params[0].temperature)
        assert replayed(replayer, strategy) == counts(run(engine, params, strategy)), strategy
    some = replayer.replay(Strategy("ssd", 3, "uniform", 2))
    assert 0 < some.cache_hits < some.cache_lookups and 0 < some.accepted < 3 * some.rounds


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_lookup_confidence_and_both_are_replayed_exactly_too(engine, temperature):
    params, replayer = trace(engine, temperature=temperature, repetition_penalty=0.7)  # so that text repeats
    strategies = [
        Strategy("sd", 9, proposer="lookup"),
        Strategy("sd", 4, proposer="lookup", min_confidence=0.6),
        Strategy("sd", 6, min_confidence=0.3),
        Strategy("sd", 3, proposer="both"),
        Strategy("sd", 5, proposer="both", min_confidence=0.1),
        Strategy("ssd", 3, "uniform", 5, proposer="both"),
        Strategy("ssd", 4, (0, 2, 1, 1, 3), min_confidence=0.2),
    ]
    for strategy in strategies:
        stats = run(engine, params, strategy)
        assert is_exact(strategy, temperature) and replayed(replayer, strategy) == counts(stats), strategy
        # An output's end cuts its last round short, so the sizes are compared without that one.
        ends = [(n, 1 + sum(each.tokens for each in own.history[:-1])) for n, own in enumerate(stats)]
        found, rounds = replayer.replay_starts(strategy, ends), [r for own in stats for r in own.history[:-1]]
        assert found.rejections == sum(each.rejected for each in rounds)
        assert found.copied == sum(each.accepted for each in rounds if each.copied)
        assert strategy.proposer == "model" or found.copied
        size = np.mean([each.drafted for each in rounds])
        assert found.shape.size == pytest.approx(size, rel=0.15 if strategy.is_grown else 1e-9)


@pytest.mark.parametrize(
    "strategy",
    [Strategy("ssd", 4, tree_nodes=13), Strategy("ssd", 6, tree_nodes=20, min_confidence=0.1)],
    ids=lambda each: each.label,
)
def test_trees_are_the_forests_own_if_the_draft_is_as_sure_off_the_true_text(strategy):
    random, count, root = np.random.default_rng(0), 60, np.zeros(1, np.int64)
    logprobs = np.log(-np.sort(-random.dirichlet(np.full(TOP, 0.05), count)) + 1e-5)
    ranks = random.geometric(0.7, count) - 1
    growth = Growth(np.minimum(logprobs, 0).astype(np.float32), ranks, np.full(count, count - 1))
    proposals, children = growth.proposals(strategy), most_children(strategy)
    untrimmed = replace(strategy, mode="sd")
    for start in range(count - strategy.lookahead):
        forest, widths = Forest(untrimmed, root, root, strategy.tree_nodes), [1]
        while rows := widths[-1]:  # a token's id is its rank
            costs = growth.costs[start + len(widths) - 1, :children].astype(np.int64)
            frontier = forest.extend(np.tile(np.arange(children), (rows, 1)), np.tile(costs, (rows, 1)))
            widths.append(len(frontier.tokens))
        tokens, parents, _ = forest.tree(0)
        depths, node = [0], 0
        for number, (token, parent) in enumerate(zip(tokens, parents, strict=True), 1):
            depths.append(depths[parent] + 1)
            node = number if (parent, token) == (node, ranks[start + depths[node]]) else node
        found = proposals.accepted, proposals.size, proposals.passes, proposals.rows
        assert [each[start] for each in found] == [depths[node], len(tokens), len(widths) - 1, sum(widths)]
        choices = (
            np.tile(np.arange(TOP), (len(depths), 1)),
            growth.costs[start + np.array(depths)].astype(int),
        )
        guessed = zip(*likely_outcomes(strategy, tokens, parents, *choices)[:2], strict=True)
        is_held = (node, ranks[start + depths[node]]) in guessed
        assert is_held == (proposals.budget_needed[start] <= strategy.branches)


@pytest.mark.parametrize(
    "strategy",
    [
        Strategy("ssd", 3, "adaptive", 6),
        Strategy("ssd", 3, "uniform", 4, fallback="ngram"),
        Strategy("ssd", 4, "adaptive", 8, tree_nodes=7),
    ],
    ids=lambda each: each.label,
)
def test_the_other_strategies_are_close_estimates(engine, traced, strategy):
    params, replayer = traced
    tokens, rounds, _, lookups, hits = counts(run(engine, params, strategy))
    assert not is_exact(strategy, params[0].temperature)
    assert replayer.replay(strategy).tokens_per_round == pytest.approx(tokens / rounds, rel=0.1)
    assert replayer.replay(strategy).hit_rate == pytest.approx(hits / lookups, abs=0.12)


@pytest.fixture(scope="module", params=[0.0, 1.0], ids=["greedy", "sampled"])
def constrained(request, engine):
    """Three answers under grammars, of which one is cut short, and a free one."""
    rows = Form(regex=r"(name: [a-z]{2,5}, size = \d{3} of [ -~]{4};\n){5}")
    forms = [rows, rows, None, Form(regex="[ -~]{20} is the whole of a long and forced sentence[.!]")]
    params = [
        SamplingParams(max_tokens=length, seed=seed, temperature=request.param, structured_outputs=form)
        for seed, (length, form) in enumerate(zip((200, 50, 30, 100), forms, strict=True))
    ]
    compiler = GrammarCompiler(engine.tokenizer, VOCABULARY, [END])
    prompts = Prompts(PROMPTS, [], [], 0, 0, (), grammars=forms, compiler=compiler)
    engine.reconfigure(Policy.always(Strategy("ar")))
    answers = [output.token_ids for output in engine.generate(PROMPTS, params)]
    with closing(DraftTracer(engine.spec, engine.binding.draft)) as tracer:
        traces = list(map(tracer.trace, PROMPTS, answers, params))
    return params, Replayer(
        [replace(each, forced=prompts.forced(n, answers[n])) for n, each in enumerate(traces)]
    )


def test_chains_and_lookup_are_replayed_exactly_under_a_grammar(engine, constrained):
    params, replayer = constrained
    unforced = Replayer([replace(each, forced=()) for each in replayer.outputs])
    for strategy in [
        Strategy("sd", 1),
        Strategy("sd", 5),
        Strategy("sd", 6, min_confidence=0.3),
        Strategy("sd", 9, proposer="lookup"),
        Strategy("sd", 3, proposer="both"),
        Strategy("ssd", 2, (24, 24, 8)),  # so many guesses that some are forced tokens
        Strategy("ssd", 4, "uniform", 5, proposer="both"),
        Strategy("ssd", 4, (0, 2, 1, 1, 3), min_confidence=0.2),
    ]:
        stats = run(engine, params, strategy)
        tokens, rounds, accepted, *hits = counts(stats)
        # The answer that was cut may end with a drafted token, where replay expects an end token.
        assert replayed(replayer, strategy) in [(tokens, rounds, accepted - n, *hits) for n in (0, 1)], (
            strategy
        )
        assert unforced.replay(strategy).rounds > rounds


@pytest.mark.parametrize("mode", ["sd", "ssd"])
def test_trees_are_close_estimates_under_a_grammar(engine, constrained, mode):
    params, replayer = constrained
    strategy = Strategy(mode, 4, "adaptive", 8, tree_nodes=7)
    tokens, rounds, *_ = counts(run(engine, params, strategy))
    assert replayer.replay(strategy).tokens_per_round == pytest.approx(tokens / rounds, rel=0.1)


def test_a_trace_with_no_draft_prices_only_lookup():
    replayer = Replayer([text_trace([1, 2, 3, 4], [1, 2, 3, 4] * 20)])
    lookup = Strategy("sd", 8, proposer="lookup")
    assert replayer.covers(lookup) and replayer.replay(lookup).tokens_per_round > 5
    assert not any(map(replayer.covers, [Strategy("sd"), Strategy("sd", proposer="both", tree_nodes=7)]))


def test_rejection_is_exact_only_when_greedy():
    strategy = Strategy("sd", acceptance="rejection")
    assert is_exact(strategy, 0) and not is_exact(strategy, 0.7)


@pytest.mark.parametrize(("a", "r"), [(0.8, 0.5), (0.5, 1.2)])
def test_a_and_r_are_recovered_from_a_trace(a, r):
    # Ranks beyond F have the chance (F + 1)^-r there, which over F = 1..16 falls a little slower than F^-r.
    assert fit_geometric(assumed_trace(a, r, 50_000)) == (
        pytest.approx(a, abs=0.01),
        pytest.approx(0.82 * r, rel=0.1),
    )


def test_ngram_matches_count_the_tokens_that_a_repeat_gets_right():
    assert text_trace([1, 2, 3, 1], [2, 3, 1, 9]).ngram_matches == [3, 2, 1, 0]
