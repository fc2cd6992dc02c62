"""A broken draft still gives the right text, so these tests look at what the draft proposes."""

import json
from dataclasses import replace

import pytest

from benchmarks.runtime import waiting_share
from ssd_runtime import Engine
from ssd_runtime.policy import Policy, PolicyEntry, Strategy
from ssd_runtime.speculation.draft_model.client import RemoteDraft
from ssd_runtime.speculation.matching import LONGEST_NGRAM, Matcher
from ssd_runtime.steps.target import TargetRunner
from ssd_runtime.timeline import WAIT, Span, perfetto_json
from support.checkpoints import make_checkpoint
from support.decoding import AR, SD, SSD, SSD_TREE, TREE, UNSURE, exactly, ids, label, under

PROMPTS = ["The quick brown fox", "jumps over", "the lazy dog, twice over"]
PARAMS = [
    exactly(60, repetition_penalty=1.5, frequency_penalty=0.5),
    exactly(60, temperature=1, seed=1, top_k=20, top_p=0.9, presence_penalty=1),
    exactly(60, temperature=0.8, seed=2, min_p=0.02, min_tokens=60, stop_token_ids=range(30)),
]


def ngram_proposal(text, count):
    return Matcher(LONGEST_NGRAM).match(text).copy(text, count)


@pytest.fixture(scope="module")
def mirror(tiny_target):
    """A model that drafts for itself, in a pool that holds one long request but not three."""
    with Engine.from_models(tiny_target, tiny_target, page_size=4, kv_pages=36, max_context=128) as engine:
        yield engine


def assert_all_accepted(outputs):
    for output in outputs:
        assert output.stats.accepted == output.stats.drafted > len(output.token_ids) / 2


@pytest.mark.parametrize("mode", ["sd", "ssd"])
@pytest.mark.parametrize("acceptance", ["coupled", "rejection"])
def test_a_model_drafting_for_itself_is_always_accepted(mirror, mode, acceptance):
    under(mirror, Strategy(mode, 4, "uniform", 5, acceptance))
    for prompt, params in zip(PROMPTS, PARAMS, strict=True):
        fresh, cached = (mirror.generate([prompt], params)[0] for _ in range(2))
        assert cached.stats.cached_tokens > 0
        assert_all_accepted([fresh, cached])
        if mode == "ssd" and acceptance == "coupled":
            assert fresh.stats.cache_hits == fresh.stats.cache_lookups == fresh.stats.rounds - 1
    crowded = mirror.generate(PROMPTS, PARAMS)
    assert sum(output.stats.preemptions for output in crowded) > 0
    assert_all_accepted(crowded)


@pytest.mark.parametrize(
    "strategy",
    [
        *(TREE, SSD_TREE, UNSURE),
        *(Strategy(mode, 4, acceptance="rejection", min_confidence=0.1) for mode in ("sd", "ssd")),
        *(Strategy(mode, 4, proposer="both") for mode in ("sd", "ssd")),
    ],
    ids=label,
)
def test_a_model_drafting_for_itself_is_accepted_to_the_end_of_each_proposal(mirror, strategy):
    under(mirror, strategy)
    outputs = [*mirror.generate(PROMPTS[:1], PARAMS[0]), *mirror.generate(PROMPTS, PARAMS)]
    assert outputs[1].stats.cached_tokens
    assert any(each.stats.preemptions for each in outputs)
    for output in outputs:
        assert output.stats.accepted > len(output.token_ids) / 3
        assert not any(each.rejected and not each.copied for each in output.stats.history)


@pytest.mark.parametrize("strategy", [SD, SSD])
def test_the_draft_reads_pages_that_only_the_target_cached(mirror, strategy):
    under(mirror, AR).generate(["z" * 50], exactly(1))
    mirror.reconfigure(type(mirror.spec.policy).always(strategy))
    (output,) = mirror.generate(["z" * 50], exactly(40))
    assert output.stats.cached_tokens == 48
    assert_all_accepted([output])


def test_a_page_that_the_target_refills_alone_has_no_draft_kv(mirror):
    under(mirror, SD).generate(["a" * 120], exactly(2))
    under(mirror, AR).generate([PROMPTS[2] * 4], exactly(1))  # into the same pages
    mirror.reconfigure(Policy.always(SD))
    (output,) = mirror.generate([PROMPTS[2] * 4], exactly(25))
    assert output.stats.cached_tokens > 90
    assert_all_accepted([output])


def test_the_draft_does_not_prefill_cached_pages_again(mirror):
    under(mirror, SD).generate([[9] * 50], exactly(2))
    with mirror.timeline() as spans:
        mirror.generate([[9] * 50], exactly(9))
    assert [span.args["tokens"] for span in spans if (span.track, span.name) == ("draft", "prefill")] == [2]


def test_a_chain_that_stops_early_leaves_its_last_token_without_draft_kv(mirror, monkeypatch, proposals):
    short, draft = Strategy("sd", 2), RemoteDraft.draft
    under(mirror, Policy((PolicyEntry(1, SD), PolicyEntry(2, short))))
    monkeypatch.setattr(RemoteDraft, "draft", lambda self, queries, _: draft(self, queries, short))
    assert_all_accepted(mirror.generate(PROMPTS[:1], PARAMS[1]))
    assert {len(query.segment.tokens) for query, _ in proposals[1:]} == {2}


@pytest.mark.parametrize(
    "ssd",
    [
        *(
            Strategy("ssd", 3, fan_out, 8, acceptance, saguaro_c=0.5)
            for fan_out in ("uniform", "geometric", "adaptive", (4, 0, 1, 3))
            for acceptance in ("coupled", "rejection")
        ),
        Strategy("ssd", 6, min_confidence=0.2),
        Strategy("ssd", 6, "uniform", min_confidence=0.2),
    ],
    ids=label,
)
def test_a_hit_is_what_drafting_afresh_gives(engine, proposals, ssd):
    def drafts(strategy):
        proposals.clear()
        for prompt, params in zip(PROMPTS, PARAMS, strict=True):
            under(engine, strategy).generate([prompt], params)
        return [
            (list(each.tokens), list(each.parents), None if each.q is None else each.q.tolist())
            for _, each in proposals
        ]

    afresh = drafts(replace(ssd, mode="sd"))
    assert drafts(ssd) == afresh
    assert {each.hit for _, each in proposals} == {True, False, None}


def test_probabilities_cross_the_link_only_for_sampled_rejection(engine, proposals):
    under(engine, SSD).generate(PROMPTS, PARAMS)
    under(engine, Strategy("ssd", acceptance="rejection")).generate(PROMPTS[:1], PARAMS[0])
    assert proposals
    assert all(each.q is None for _, each in proposals)
    proposals.clear()
    engine.generate(PROMPTS[:1], PARAMS[1])
    assert {tuple(each.q.shape) for _, each in proposals} == {(3, 260)}


def test_only_rows_that_missed_are_drafted_again(engine):
    with under(engine, Strategy("ssd", 3, fan_out_budget=3)).timeline() as spans:
        outputs = engine.generate(PROMPTS, PARAMS)
    drafted = sum(span.args["requests"] for span in spans if span.name in ("draft", "miss"))
    assert drafted == sum(each.stats.rounds - each.stats.cache_hits for each in outputs)
    assert any(span.name == WAIT and span.args["hits"] and span.args["misses"] for span in spans)


def test_the_ngram_fallback_answers_a_miss_from_the_text(engine, proposals):
    under(engine, Strategy("ssd", 3, fan_out_budget=2, fallback="ngram"))
    (output,) = engine.generate(PROMPTS[:1], exactly(60))
    text = output.prompt_token_ids + output.token_ids
    misses = [(query, each) for query, each in proposals if each.hit is False]
    assert misses
    for query, proposal in misses:
        assert list(proposal.tokens) == ngram_proposal(text[: query.segment.end], 3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([1, 2, 3, 4, 9, 3, 5, 1, 2, 3], [4, 9, 3]),  # the longest match wins over the latest
        ([7, 8, 7], [8, 7, 8]),
        ([1, 2, 3], [3, 3, 3]),
        ([5], [5, 5, 5]),
    ],
)
def test_ngram_proposals(text, expected):
    assert ngram_proposal(text, 3) == expected


def test_fan_out_counts():
    assert Strategy("ssd", 7, "uniform", 24).fan_out_counts == (3,) * 8
    assert Strategy("ssd", 3, "uniform", 6).fan_out_counts == (2, 1, 1, 2)
    assert Strategy("ssd", 2, [4, 0, 1]).branches == 5
    # With a = 0.64 and r = 1 the weights are 1, 0.8 and 0.64 / 0.6.
    assert Strategy("ssd", 2, "geometric", 43, geometric_a=0.64, geometric_r=1).fan_out_counts == (15, 12, 16)


@pytest.mark.parametrize("mode", ["sd", "ssd"])
def test_a_request_outlives_the_drafts_context(engine, tmp_path, tiny_target, mode):
    short = make_checkpoint(tmp_path, like=tiny_target, max_position_embeddings=32)
    prompts = ["abcdefgh", "x" * 40]
    with Engine.from_models(tiny_target, short, mode=mode) as limited:
        outputs = limited.generate(prompts, exactly(60))
    assert ids(outputs) == ids(under(engine, AR).generate(prompts, exactly(60)))
    assert outputs[0].stats.accepted > 0 == outputs[0].stats.history[-1].drafted == outputs[1].stats.drafted


def test_the_timeline_holds_each_round_and_each_miss(engine):
    with under(engine, Strategy("ssd", 3, fan_out_budget=2)).timeline() as spans:
        stats = engine.generate(PROMPTS[:1], PARAMS[0])[0].stats
    events = json.loads(perfetto_json(spans))["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    work = [(tracks[event["tid"]], event["name"]) for event in events if event["ph"] == "X"]
    assert work.count(("target", "verify")) == work.count(("draft", "branches")) == stats.rounds
    assert work.count(("draft", "miss")) == stats.cache_lookups - stats.cache_hits > 0


def test_the_draft_finishes_its_branches_while_the_target_is_still_verifying(engine, monkeypatch):
    workers, during, draft, verify = [], [], RemoteDraft.draft, TargetRunner.verify

    def noted(self, *arguments):
        workers.append(self)
        return draft(self, *arguments)

    def held(self, *arguments):
        if workers:  # the worker answers once it is free
            during.append([span.name for span in workers[-1].record(True)])
        return verify(self, *arguments)

    monkeypatch.setattr(RemoteDraft, "draft", noted)
    monkeypatch.setattr(TargetRunner, "verify", held)
    with under(engine, SSD).timeline():
        stats = engine.generate(PROMPTS[:1], PARAMS[0])[0].stats
    assert [names[-1] for names in during] == ["branches"] * stats.rounds
    assert during.count(["branches"]) == stats.cache_hits > 0  # a hit costs the draft no pass


def test_waiting_share_leaves_out_prefill_and_the_draft():
    spans = [
        Span("target", "prefill", 0, 50),
        Span("target", WAIT, 50, 51),
        Span("target", "verify", 51, 54),
        Span("draft", "branches", 51, 53),
    ]
    assert waiting_share(spans) == 0.25
