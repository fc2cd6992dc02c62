"""Prompts are read in the pass that decodes, under a budget of tokens."""

from dataclasses import astuple, replace

import pytest

from ssd_runtime import Engine, InputError, Placement, Policy, PolicyEntry, Strategy, StructuredOutputsParams
from ssd_runtime.steps.target import TargetRunner
from ssd_tune.measure.steps import merged, timed_steps
from support.decoding import AR, BOTH, LOOKUP, SD, SSD, SSD_TREE, TREE, exactly, ids, label, under

STEM = "You are a helpful assistant. "
REQUESTS = [
    ("a", exactly(40, temperature=1, seed=1, logprobs=2, repetition_penalty=1.3)),
    (STEM + "Why is the sky blue?", exactly(20, logprobs=1, prompt_logprobs=1)),
    (STEM + "abc" * 9, exactly(30, temperature=0.7, seed=2, logit_bias={5: 4.0})),
    ("Hi", exactly(12, structured_outputs=StructuredOutputsParams(regex="[a-f]{3}-[0-9]{20}"))),
    ("def f(x):\n" * 4, exactly(1, logprobs=0, prompt_logprobs=0)),
    (STEM + "Hello", exactly(9, prompt_logprobs=2)),
    (STEM + "Hello again", exactly(9, frequency_penalty=1)),
]
PROMPTS, PARAMS = map(list, zip(*REQUESTS, strict=True))


def essence(outputs):
    return [(each.token_ids, each.logprobs, each.prompt_logprobs) for each in outputs]


@pytest.fixture
def limited(engine):
    """The shared engine, whose limits are put back afterwards."""
    capacity = engine.spec.capacity
    yield engine
    engine.reconfigure(max_batch=capacity.max_batch, prefill_chunk=capacity.prefill_chunk)


@pytest.fixture(scope="module")
def alone(engine):
    return essence(under(engine, AR).generate(*request)[0] for request in REQUESTS)


@pytest.mark.parametrize("strategy", [AR, SD, SSD, TREE, SSD_TREE, LOOKUP, BOTH], ids=label)
def test_every_budget_gives_each_requests_own_tokens_and_logprobs(limited, alone, strategy):
    for max_batch, budget in ((8, 16), (3, 7), (8, 1)):
        under(limited, strategy).reconfigure(max_batch=max_batch, prefill_chunk=budget)
        outputs = limited.generate(PROMPTS, PARAMS)
        assert essence(outputs) == alone
        shared = [each for output in outputs for each in output.stats.history if each.prefill_tokens]
        assert 0 < max(each.prefill_tokens for each in shared) <= budget
        assert any(each.drafted for each in shared) == (strategy != AR)
        assert outputs[-1].stats.cached_tokens >= 32


def test_two_ranks_share_a_pass(tiny_target, tiny_draft):
    settings = {"placement": Placement(ranks=2, draft="shared"), "max_batch": 3, "prefill_chunk": 16}
    with Engine.from_models(tiny_target, tiny_draft, policy=Policy.always(TREE), **settings) as engine:
        requests = [(prompt, replace(params, max_tokens=8)) for prompt, params in REQUESTS[:4]]
        outputs = engine.generate(*map(list, zip(*requests, strict=True)))
        assert any(each.prefill_tokens and each.drafted for each in outputs[0].stats.history)
        assert essence(outputs) == essence(under(engine, AR).generate(*each)[0] for each in requests)


def test_rejection_draws_the_same_tokens_beside_a_prompt(engine):
    under(engine, Strategy("sd", 4, acceptance="rejection"))
    params = exactly(30, temperature=1, seed=5)
    together = engine.generate(["a", "b" * 100], [params, exactly(1)])
    assert sum(bool(each.prefill_tokens and each.drafted) for each in together[0].stats.history) > 5
    assert ids(together[:1]) == ids(engine.generate("a", params))


def test_a_step_is_one_pass_whose_head_has_only_the_rows_that_need_a_token(engine, monkeypatch):
    passes, run = [], TargetRunner._run

    def spy(self, shapes, *others):
        passes.append([shape.rows for shape in shapes])
        return run(self, shapes, *others)

    monkeypatch.setattr(TargetRunner, "_run", spy)
    first, *_ = under(engine, AR).generate([[1] * 20, [2] * 3, [3] * 25], [exactly(5), *[exactly(1)] * 2])
    assert passes == [[16], [16, 2], [16, 1], [2, 2], [1], [1]]
    assert [each.prefill_tokens for each in first.stats.history] == [15, 1, 0, 0]
    assert [each.has_prefill for each in first.stats.history] == [True, True, False, False]


@pytest.fixture(scope="module")
def local(tiny_target):
    """A draft on the target's device, which speculates below a batch of 3."""
    policy = Policy((PolicyEntry(1, SD), PolicyEntry(3, AR)))
    with Engine.from_models(tiny_target, tiny_target, policy=policy, max_batch=4, prefill_chunk=32) as engine:
        yield engine


def draft_prefills(engine, prompts, params):
    engine.clear_prefix_cache()
    with engine.timeline() as spans:
        outputs = engine.generate(prompts, params)
    return outputs, [span for span in spans if (span.track, span.name) == ("draft", "prefill")]


def test_a_burst_does_not_wait_for_the_draft_which_catches_up_when_the_mode_changes(local):
    outputs, spans = draft_prefills(local, [[n] * 70 for n in range(4)], [exactly(15)] * 3 + [exactly(60)])
    assert min(span.start for span in spans) > max(each.stats.first_token_time for each in outputs)
    assert max(span.args["tokens"] for span in spans) == 32
    history = outputs[-1].stats.history
    assert sum(each.draft_prefill_tokens for each in history) >= 70
    assert history[-2].accepted == 4


def test_the_draft_reads_a_prompts_last_chunk_after_the_first_token(local):
    (output,), spans = draft_prefills(local, [[1] * 50], exactly(11))
    assert [(span.args["tokens"], span.start > output.stats.first_token_time) for span in spans] == [
        (32, False),
        (18, True),
    ]
    assert [(each.accepted, each.draft_prefill_tokens) for each in output.stats.history] == [(4, 18), (4, 0)]


def test_an_answer_of_one_token_needs_no_draft(local):
    assert not draft_prefills(local, [[1] * 100], exactly(1))[1]


@pytest.mark.parametrize(("name", "value"), [("max_batch", 5), ("prefill_chunk", 33), ("max_batch", 0)])
def test_limits_above_those_of_the_load_are_refused(local, name, value):
    with pytest.raises(InputError, match=name):
        local.reconfigure(**{name: value})
    assert local.generate([[1]], exactly(1))


def test_the_timeline_gives_the_work_of_each_step_and_all_of_its_time(local):
    local.generate([[2] * 9], exactly(3))
    local.clear_prefix_cache()
    with local.timeline() as spans:
        local.generate([[1] * 50], exactly(16))
    steps = list(timed_steps(spans))
    assert [astuple(each)[1:-1] for each in steps] == [
        (0, 0, 0, 32, 0, 16, 0),
        (0, 0, 0, 18, 32, 41, 16),
        (0, 1, 1, 0, 18, 0, 41),
        *[(0, 1, 1, 0, 0, 0, 0)] * 2,
    ]
    assert sum(each.seconds for each in steps[2:]) == pytest.approx(
        spans[-1].end - max(span.end for span in spans if (span.track, span.name) == ("target", "prefill"))
    )
    assert [each.count for each in merged(steps)] == [1, 1, 1, 2]
