"""The `Proposer` interface: another way of drafting plugs in, and a proposal may have any length up to K."""

from contextlib import closing
from dataclasses import replace

import pytest

from ssd_kernels.settings import pack_settings
from ssd_runtime import Device, Engine, Options, Policy, Strategy
from ssd_runtime.loop import core
from ssd_runtime.speculation.draft_model.runner import LocalDraft, load_draft, open_draft_device
from ssd_runtime.speculation.draft_model.wire import Query
from ssd_runtime.speculation.matching import Matcher
from ssd_runtime.speculation.proposer import Proposal, Proposer
from ssd_runtime.steps.segment import Segment
from ssd_runtime.timeline import TimelineRecorder
from support.decoding import AR, cut_proposals, exactly, ids, shortened, under

PROMPTS = ["abcabcabcabc", "Why is the sky blue?", "def f(x):\n" * 3, "a"]
PARAMS = [
    exactly(50, logprobs=2),
    exactly(None, temperature=0.3, seed=1, logprobs=0),
    exactly(40, frequency_penalty=-1),
    exactly(45, temperature=1, seed=2, top_k=2),
]


class CyclingProposer(Proposer):
    """Copies from the request's own text, from 0 to K tokens in turn."""

    def __init__(self):
        self.indexes = {}

    def prefill(self, request, end, strategy):
        self.indexes.setdefault(request, Matcher(3))

    def propose(self, batch, strategy):
        lengths = {request: len(request.tokens) % (strategy.lookahead + 1) for request in batch}
        matches = {each: self.indexes[each].match(each.tokens) for each in batch}
        return {each: Proposal(matches[each].copy(each.tokens, lengths[each])) for each in batch}

    def release(self, request):
        self.indexes.pop(request, None)


def essence(outputs):
    return [(each.token_ids, each.logprobs) for each in outputs]


def lengths_proposed(outputs):
    return {each.drafted for output in outputs for each in output.stats.history[:-1]}


@pytest.mark.parametrize("acceptance", ["coupled", "rejection"])
def test_a_proposer_with_no_draft_model_gives_plain_decodings_tokens(tiny_target, monkeypatch, acceptance):
    """The pool is small enough to preempt, and one request runs to the end of the context."""
    proposer = CyclingProposer()
    monkeypatch.setattr(core, "open_proposer", lambda *_: proposer)
    monkeypatch.setattr(Policy, "needs_draft", False)
    with Engine.from_models(tiny_target, page_size=4, kv_pages=40, max_context=80) as engine:
        expected = engine.generate(PROMPTS, PARAMS)
        outputs = under(engine, Strategy("sd", 4, acceptance=acceptance)).generate(PROMPTS, PARAMS)
        assert (engine.spec.draft, engine.status().draft) == (None, "none")
    assert essence(outputs) == essence(expected)
    assert lengths_proposed(outputs) == {0, 1, 2, 3, 4}
    assert sum(each.stats.accepted for each in outputs) > 10
    assert any(each.stats.preemptions for each in outputs)
    assert not proposer.indexes


@pytest.mark.parametrize("mode", ["sd", "ssd"])
@pytest.mark.parametrize("lengths", [[0], [1], [3, 0, 4, 1, 2]], ids=str)
def test_short_proposals_give_plain_decodings_tokens(engine, monkeypatch, mode, lengths):
    expected = under(engine, AR).generate(PROMPTS, PARAMS)
    cut_proposals(monkeypatch, lengths)
    outputs = under(engine, Strategy(mode, 4)).generate(PROMPTS, PARAMS)
    assert essence(outputs) == essence(expected)
    assert lengths_proposed(outputs) | {0} == {0, *lengths}
    greedy = under(engine, Strategy(mode, 4, acceptance="rejection")).generate(PROMPTS, PARAMS)[::2]
    assert ids(greedy) == ids(expected[::2])


@pytest.mark.parametrize("length", range(3))
def test_ssd_drafts_branches_for_a_short_proposal(engine, length):
    """After a proposal that is accepted whole, the cache holds what drafting afresh gives."""
    strategy = Strategy("ssd", 3, "uniform", 8)
    spec = replace(engine.spec, policy=Policy.always(strategy))
    text, pages, settings = [7, 20, 90, 41], range(8), pack_settings(frequency=2)
    with closing(open_draft_device(spec, Device(), Options())) as backend:
        draft = LocalDraft(load_draft(spec, backend), spec, TimelineRecorder())
        draft.prefill(Segment(text[:-1], 0, pages, settings))
        queries = [Query(0, Segment(text[-1:], len(text) - 1, pages, settings))]
        (whole,) = draft.draft(queries, strategy)
        draft.look_ahead(queries, [shortened(whole, length)], strategy)

        bonus = Segment([whole.tokens[length]], len(text) + length, pages, settings)
        (cached,) = draft.draft([Query(0, bonus, accepted=length)], strategy)
        (afresh,) = draft.draft([Query(0, bonus)], strategy)
    assert (cached.hit, afresh.hit) == (True, None)
    assert list(cached.tokens) == list(afresh.tokens)
