"""What the draft proposes when its confidence shapes the proposal, and what the target then runs."""

import heapq
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

from ssd_runtime import Engine, InputError, ModelSource, Policy, Strategy
from ssd_runtime.speculation.draft_model.client import RemoteDraft
from ssd_runtime.speculation.forest import IMPOSSIBLE, Forest, costs_of, likely_outcomes
from ssd_runtime.speculation.proposer import Proposal
from ssd_runtime.steps.target import TargetRunner
from support.decoding import AR, SD, SSD_TREE, TREE, UNSURE, exactly, ids, label, under
from support.logits import our_logits, target_runner

PROMPT, PROMPTS = [5, 6, 7, 8], ["Why is the sky blue?", "a", "def f(x):\n" * 3]
ROUNDING = 0.004  # each token's log-probability is rounded to a thousandth


@pytest.fixture(scope="module")
def draft_logprobs(tiny_draft, engine):
    """The draft's log-probabilities after a text, from a plain pass over all of it."""
    with target_runner(tiny_draft, numerics=engine.spec.numerics) as runner:
        yield lambda text: log_softmax(our_logits(runner, list(text))[-1].astype(float))


def paths_of(proposal):
    paths = [()]
    for token, parent in zip(proposal.tokens, proposal.parents, strict=True):
        paths.append((*paths[parent], token))
    return paths[1:]


def likeliest_paths(logprobs, text, depth):
    """Yields each path with its cost, the likeliest first."""
    heap = [(0.0, ())]
    while True:
        cost, path = heapq.heappop(heap)
        if path:
            yield path, cost
        if len(path) < depth:
            row = logprobs([*text, *path])
            for token in np.argsort(-row)[:8].tolist():
                heapq.heappush(heap, (cost - row[token], (*path, token)))


def test_a_tree_holds_the_likeliest_paths(engine, proposals, draft_logprobs):
    (output,) = under(engine, TREE).generate([PROMPT], exactly(50))
    assert any(len(query.segment.tokens) > 2 for query, _ in proposals)  # a path left the trunk
    for query, proposal in proposals:
        text = [*PROMPT, *output.token_ids][: query.segment.end]
        ranked = likeliest_paths(draft_logprobs, text, TREE.draft_length)
        costs = dict(next(ranked) for _ in range(TREE.tree_nodes + 3))
        last = sorted(costs.values())[TREE.tree_nodes - 1]
        assert len(set(paths_of(proposal))) == TREE.tree_nodes
        assert max(costs[path] for path in paths_of(proposal)) <= last + ROUNDING


@pytest.mark.parametrize("strategy", [UNSURE, replace(UNSURE, mode="ssd")], ids=label)
def test_a_chain_ends_with_the_token_that_makes_it_unlikely(engine, proposals, draft_logprobs, strategy):
    (output,) = under(engine, strategy).generate([PROMPT], exactly(24))
    for query, proposal in proposals:
        text, confidence = [*PROMPT, *output.token_ids][: query.segment.end], 1.0
        for token in proposal.tokens:
            assert confidence >= strategy.min_confidence - ROUNDING
            row = draft_logprobs(text)
            assert token == row.argmax()
            text, confidence = [*text, token], confidence * np.exp(row.max())
        assert confidence < strategy.min_confidence + ROUNDING or len(proposal.tokens) == strategy.lookahead
    assert len({len(each.tokens) for _, each in proposals}) > 2


def test_a_cached_tree_is_what_drafting_afresh_gives(engine, proposals, monkeypatch):
    def trees():
        proposals.clear()
        under(engine, Strategy("ssd", 3, fan_out_budget=3, tree_nodes=4))  # so few that each node gets a row
        engine.generate(PROMPTS, exactly(50, temperature=1, seed=3, frequency_penalty=0.5))
        return [paths_of(each) for _, each in proposals], {each.hit for _, each in proposals}

    cached, draft = trees(), RemoteDraft.draft

    def without_outcomes(self, queries, strategy):
        return draft(self, [replace(each, accepted=None) for each in queries], strategy)

    monkeypatch.setattr(RemoteDraft, "draft", without_outcomes)
    assert trees() == (cached[0], {None})
    assert cached[1] == {True, False, None}


@pytest.mark.parametrize(("after_second", "expected"), [(0.9, [1, 3, 2, 5]), (0.02, [1, 3])])
def test_ssd_leaves_a_node_to_the_cache_if_its_children_are_hard_to_guess(after_second, expected):
    forest = Forest(Strategy("ssd", 2, tree_nodes=4), np.array([0]), np.array([0]), rows=4)
    forest.extend(np.array([[1, 2]]), costs_of(np.log([[0.6, 0.3]])))
    forest.extend(np.array([[3, 4], [5, 6]]), costs_of(np.log([[0.9, 0.005], [after_second, 0.005]])))
    assert forest.tree(0).tokens == expected


def test_ssd_keeps_the_drafts_first_choice_wherever_it_keeps_another():
    forest = Forest(Strategy("ssd", 3, tree_nodes=4), np.array([0]), np.array([0]), rows=4)
    forest.extend(np.array([[1]]), costs_of(np.log([[0.99]])))
    forest.extend(np.array([[2, 3]]), costs_of(np.log([[0.5, 0.4]])))
    forest.extend(np.array([[4], [5]]), costs_of(np.log([[0.01], [0.95]])))
    assert forest.tree(0).tokens == [1, 2, 3, 5]


def test_short_proposals_take_fewer_rows_and_fewer_draft_passes(engine, monkeypatch):
    shapes, run = [], TargetRunner._run

    def spy(self, steps, segments, *others):
        shapes.append((steps[0], [len(each.tokens) for each in segments]))
        return run(self, steps, segments, *others)

    under(engine, UNSURE)
    monkeypatch.setattr(TargetRunner, "_run", spy)
    with engine.timeline() as spans:
        (alone,) = engine.generate([PROMPT], exactly(40))
    passes = [span.args["passes"] for span in spans if span.name == "draft"]
    assert passes[:-1] == [each.drafted for each in alone.stats.history[:-1]]
    engine.generate(PROMPTS, exactly(40))
    verifies = [(shape.rows, lengths) for shape, lengths in shapes if shape.packed_rows]
    assert all(sum(lengths) <= rows < 1.25 * sum(lengths) for rows, lengths in verifies)
    assert any(len(set(lengths)) == 3 for _, lengths in verifies)


@pytest.mark.parametrize("strategy", [TREE, SSD_TREE], ids=label)
def test_a_tree_accepts_more_than_a_chain(engine, strategy):
    chain, tree = (under(engine, each).generate(PROMPTS, exactly(100)) for each in (SD, strategy))
    assert sum(each.stats.rounds for each in tree) < 0.9 * sum(each.stats.rounds for each in chain)


def test_a_path_that_is_not_moved_into_the_pages_is_caught(engine, monkeypatch):
    expected = ids(under(engine, AR).generate(PROMPTS, exactly(40)))
    monkeypatch.setattr(TargetRunner, "keep", lambda *_: None)
    assert ids(under(engine, TREE).generate(PROMPTS, exactly(40))) != expected
    engine.clear_prefix_cache()


def test_a_pool_that_is_replaced_for_more_scratch_slots_is_filled_again(tiny_target):
    """The first change replaces the draft's pool alone, and the second the target's too."""
    with Engine.from_models(tiny_target, tiny_target, mode="sd", page_size=4, max_batch=1) as engine:
        first = engine.generate(PROMPTS[0], exactly(20))
        for strategy, cached in ((UNSURE, True), (TREE, False), (TREE, True)):
            engine.reconfigure(Policy.always(strategy))
            (again,) = engine.generate(PROMPTS[0], exactly(20))
            assert (ids([again]), again.stats.cached_tokens > 0) == (ids(first), cached)
            assert not any(each.rejected for each in again.stats.history)


def test_the_walk_follows_the_targets_choices():
    tree = Proposal([7, 8, 9, 8, 5], tree=[0, 1, 0, 3, 4])
    assert tree.accepted_path([9, 8, 0, 8, 1, 2]) == [0, 3, 4]
    assert tree.accepted_path([8, 8, 8, 8, 5, 5]) == [0]
    assert [tree.goes_on_after(node) for node in range(6)] == [True, True, False, True, True, False]


@pytest.mark.parametrize(("best", "frontier"), [(0.35, [1, 2]), (0.25, [])])
def test_a_tree_stops_growing_when_its_likeliest_path_is_unlikely(best, frontier):
    forest = Forest(Strategy("sd", 4, tree_nodes=9, min_confidence=0.3), np.array([0]), np.array([0]), rows=9)
    assert forest.extend(np.array([[1, 2]]), costs_of(np.log([[best, 0.1]]))).tokens.tolist() == frontier
    assert forest.tree(0).tokens == [1, 2]


def test_scarce_rows_go_to_the_likeliest_outcomes_paths():
    forest = Forest(Strategy("sd", 3, tree_nodes=5), np.array([0, 0, 1]), np.array([100, 2000, 9000]), rows=2)
    frontier = forest.extend(np.arange(6).reshape(3, 2), np.array([[300, 1500]] * 3))
    assert (frontier.requests.tolist(), frontier.tokens.tolist()) == ([0, 0, 1, 1], [0, 1, 4, 5])
    forest.extend(10 + np.arange(8).reshape(4, 2), np.array([[100, IMPOSSIBLE]] * 4))
    assert forest.tree(0)[:2] == ([0, 10, 1, 12], [0, 1, 0, 3])
    assert forest.tree(1)[:2] == ([2, 3], [0, 0])


@pytest.mark.parametrize(
    ("fan_out", "expected"), [("adaptive", {(1, 4), (0, 3), (2, 7)}), ((0, 1, 2), {(1, 4), (2, 7), (1, 5)})]
)
def test_outcomes_leave_out_the_drafted_tokens(fan_out, expected):
    tokens = np.arange(1, 10).reshape(3, 3)
    costs = costs_of(np.log([[0.5, 0.25, 0.2], [0.7, 0.2, 0.1], [0.6, 0.3, 0.1]]))
    nodes, bonuses, _ = likely_outcomes(
        Strategy("ssd", 2, fan_out, 3, tree_nodes=2), [1, 2], [0, 0], tokens, costs
    )
    assert set(zip(nodes.tolist(), bonuses.tolist(), strict=True)) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tree_nodes": 4, "acceptance": "rejection"}, "rejection.* tree_nodes .*not be exact"),
        ({"proposer": "lookup", "mode": "ssd"}, 'proposer="lookup" has no draft'),
        ({"proposer": "both"}, "need a draft model"),
        ({"proposer": "model", "tree_nodes": 7}, "need a draft model"),
        ({"proposer": "ngram"}, "Unknown proposer 'ngram'"),
        ({"tree_nodes": 128}, "tree_nodes must be a whole number at least 0 and at most 127"),
        ({"min_confidence": 1.5}, "min_confidence must be a number at least 0 and at most 1"),
        ({"min_confidence": float("nan")}, "min_confidence must be"),
    ],
    ids=str,
)
def test_what_cannot_run_is_refused_by_name(tiny_target, tiny_draft, settings, message):
    with pytest.raises(InputError, match=message):
        Engine.from_models(tiny_target, None if "proposer" in settings else tiny_draft, **settings)


def test_an_imposed_acceptance_refuses_proposals_that_vary(tiny_target, tiny_draft):
    with pytest.raises(InputError, match="chains of a fixed length"):
        Engine.from_models(
            ModelSource(tiny_target, weights="random", acceptance=0.8), tiny_draft, tree_nodes=4
        )
