"""The joint distribution of the first tokens is the target's, for every rule, and planted errors show."""

import re
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from tokenizers import Tokenizer, decoders, models

import ssd_runtime.speculation.draft_model.client
import ssd_runtime.speculation.grammar
from ssd_runtime import Engine, StructuredOutputsParams
from ssd_runtime.policy import Strategy
from ssd_runtime.steps.target import TargetRunner
from support.checkpoints import make_checkpoint
from support.decoding import AR, cut_proposals, exactly, ids, label, shortened, under

VOCABULARY, PROMPT, LENGTH, SAMPLES = 6, [1, 4], 5, 2000
FILTERED = exactly(
    LENGTH,
    temperature=4,
    top_k=4,
    top_p=0.85,
    min_p=0.02,
    repetition_penalty=1.3,
    presence_penalty=0.4,
    frequency_penalty=0.5,
)
PLAIN = exactly(LENGTH, temperature=2.5)
LETTERS, FORM = "$abcde", "[abc][b-e](a[b-e]|[de]c)[a-d]"
IN_FORM = replace(PLAIN, temperature=7, top_k=4, structured_outputs=StructuredOutputsParams(regex=FORM))
TEXTS = [
    each for each in product(range(6), repeat=LENGTH) if re.match(FORM, "".join(LETTERS[t] for t in each))
]
REJECTION = Strategy("ssd", 2, "uniform", 3, "rejection", saguaro_top=2)
UNSURE = replace(REJECTION, draft_length=3, min_confidence=0.3)
TREE = Strategy("sd", 2, fan_out_budget=3, tree_nodes=4)
LOOKUP = Strategy("sd", 3, acceptance="rejection", proposer="lookup")


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """The draft is an unrelated model."""
    folders = []
    for seed in (3, 4):
        folder = tmp_path_factory.mktemp("six-tokens")
        folders.append(
            make_checkpoint(folder, seed=seed, vocab_size=VOCABULARY, eos_token_id=0, bos_token_id=1)
        )
        Path(folder, "tokenizer_config.json").unlink()
        letters = Tokenizer(models.BPE({letter: token for token, letter in enumerate(LETTERS)}, []))
        letters.decoder = decoders.ByteLevel()
        letters.save(str(folder / "tokenizer.json"))
    with Engine.from_models(*folders, max_context=16, page_size=4, prefill_chunk=16, max_batch=32) as engine:
        yield engine


def next_token_odds(logits, output, params):
    """The sampling rules, written out apart from the kernels."""
    scores = np.array(logits)
    if params.structured_outputs:
        legal = {text[len(output)] for text in TEXTS if text[: len(output)] == output}
        scores[list(set(range(VOCABULARY)) - legal)] = -np.inf
    for token in {*PROMPT, *output}:
        scores[token] *= 1 / params.repetition_penalty if scores[token] > 0 else params.repetition_penalty
    for token, count in Counter(output).items():
        scores[token] -= params.presence_penalty + count * params.frequency_penalty
    odds = np.exp((scores - scores.max()) / params.temperature)
    odds[odds < params.min_p] = 0
    order = np.argsort(-odds)
    odds[order[params.top_k or VOCABULARY :]] = 0
    before = np.cumsum(odds[order]) - odds[order]
    odds[order[before >= params.top_p * odds.sum()]] = 0
    return odds / odds.sum()


@pytest.fixture(scope="module")
def truth(engine):
    """For each set of params, the probability of every possible output."""
    under(engine, AR)
    logits, verify = {}, TargetRunner.verify

    def spy(self, *arguments):
        tokens = verify(self, *arguments)
        logits["latest"] = self.logits(0, [-1])[0].astype(float)
        return tokens

    def after(output):
        if output not in logits:
            engine.generate([[*PROMPT, *output]], exactly(1))
            logits[output] = logits["latest"]
        return logits[output]

    joints = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TargetRunner, "verify", spy)
        for params in (FILTERED, PLAIN, IN_FORM):
            joint = {(): 1.0}
            for _ in range(LENGTH):
                joint = {
                    (*output, token): mass * odds
                    for output, mass in joint.items()
                    for token, odds in enumerate(next_token_odds(after(output), output, params))
                    if odds > 0
                }
            joints[params] = joint
    return joints


def p_value(engine, truth, strategy, params):
    """A chi-square test over whole outputs. Rare ones are pooled by their last two tokens."""
    seeded = [replace(params, seed=seed) for seed in range(SAMPLES)]
    outputs = under(engine, strategy).generate([PROMPT] * SAMPLES, seeded)
    if strategy.mode == "ssd":
        hits, lookups = (
            sum(getattr(each.stats, name) for each in outputs) for name in ("cache_hits", "cache_lookups")
        )
        assert min(hits, lookups - hits) > SAMPLES / 10
    seen, joint = Counter(map(tuple, ids(outputs))), truth[params]
    if not seen.keys() <= joint.keys():
        return 0.0
    cells = {output: output for output in joint}
    for kept in (2, 0):
        mass = Counter()
        for output, cell in cells.items():
            mass[cell] += joint[output] * SAMPLES
        cells = {output: cell if mass[cell] >= 8 else cell[LENGTH - kept :] for output, cell in cells.items()}
    observed, expected = Counter(), Counter()
    for output, cell in cells.items():
        observed[cell] += seen[output]
        expected[cell] += joint[output] * SAMPLES
    assert len(expected) > 30
    return chisquare([observed[cell] for cell in expected], list(expected.values())).pvalue


@pytest.mark.parametrize(
    ("strategy", "params"),
    [
        (Strategy("ssd", 2, "adaptive", 3), FILTERED),
        (Strategy("ssd", 2, "geometric", 3, fallback="ngram"), PLAIN),
        (replace(REJECTION, mode="sd"), FILTERED),
        (REJECTION, PLAIN),
        (replace(REJECTION, saguaro_c=0.5, fan_out="geometric"), FILTERED),
        (replace(REJECTION, saguaro_c=0.1, fan_out=(2, 1, 0), fallback="ngram"), FILTERED),
        (replace(REJECTION, fan_out="adaptive", fallback="ngram"), PLAIN),
        (replace(REJECTION, saguaro_c=0.3, fan_out="adaptive", draft_length=1, fan_out_budget=2), FILTERED),
        (TREE, PLAIN),
        (replace(TREE, mode="ssd", proposer="both"), FILTERED),
        (replace(UNSURE, mode="sd", saguaro_c=0.5), FILTERED),
        (replace(UNSURE, proposer="both", fan_out="adaptive", fallback="ngram"), PLAIN),
        (LOOKUP, PLAIN),
        (replace(REJECTION, mode="sd", draft_length=4), IN_FORM),
        (replace(UNSURE, mode="sd", min_confidence=0.1), IN_FORM),
    ],
    ids=lambda each: each.label if isinstance(each, Strategy) else f"top_k={each.top_k}",
)
def test_outputs_follow_the_targets_distribution(engine, truth, strategy, params):
    assert p_value(engine, truth, strategy, params) > 1e-3


@pytest.mark.parametrize("mode", ["sd", "ssd"])
def test_short_proposals_follow_the_targets_distribution(engine, truth, monkeypatch, mode):
    cut_proposals(monkeypatch, [1, 2, 1, 0, 1])
    assert p_value(engine, truth, replace(REJECTION, mode=mode), PLAIN) > 1e-3


def test_the_wrong_q_is_caught(engine, truth, monkeypatch):
    """The target is told q as it was before Saguaro sampling changed it."""
    decode = ssd_runtime.speculation.draft_model.client.decode_proposal

    def undamped(head, q):
        proposal = decode(head, q)
        wrong = proposal.q.scatter(1, top := proposal.q.topk(2).indices, proposal.q.gather(1, top) / 0.3)
        return replace(proposal, q=wrong / wrong.sum(1, keepdim=True))

    monkeypatch.setattr(ssd_runtime.speculation.draft_model.client, "decode_proposal", undamped)
    assert p_value(engine, truth, replace(REJECTION, saguaro_c=0.3), PLAIN) < 1e-6


def rewrite_verdicts(monkeypatch, rewrite):
    """`rewrite(segment, logits, chosen, has q)` may change the target's tokens in place."""
    verify = TargetRunner.verify

    def planted(self, segments, strategy, q, *others):
        verdicts = verify(self, segments, strategy, q, *others)
        for index, (segment, chosen) in enumerate(zip(segments, verdicts, strict=True)):
            rewrite(segment, self.logits(index, range(len(chosen))), chosen, index in q)
        return verdicts

    monkeypatch.setattr(TargetRunner, "verify", planted)


def test_a_bonus_from_p_in_place_of_the_residual_is_caught(engine, truth, monkeypatch):
    generator = torch.Generator().manual_seed(0)

    def redraw(segment, logits, chosen, _):
        for depth, drafted in enumerate(segment.tokens[1:]):
            if chosen[depth] != drafted:
                p = torch.tensor(logits[depth] / PLAIN.temperature).softmax(0)
                chosen[depth] = int(torch.multinomial(p, 1, generator=generator))

    rewrite_verdicts(monkeypatch, redraw)
    assert p_value(engine, truth, REJECTION, PLAIN) < 1e-6


@pytest.mark.parametrize("strategy", [replace(REJECTION, fallback="ngram"), LOOKUP], ids=label)
def test_a_copy_accepted_greedily_is_caught(engine, truth, monkeypatch, strategy):
    def greedy(segment, logits, chosen, has_q):
        for depth, drafted in enumerate(segment.tokens[1:]):
            if not has_q and logits[depth].argmax() == drafted:
                chosen[depth] = drafted

    rewrite_verdicts(monkeypatch, greedy)
    assert p_value(engine, truth, strategy, PLAIN) < 1e-6


def test_a_chain_that_drops_an_unlikely_draw_is_caught(engine, truth, monkeypatch):
    decode = ssd_runtime.speculation.draft_model.client.decode_proposal

    def by_the_draw(head, q):
        proposal = decode(head, q)
        unlikely = (depth for depth, token in enumerate(proposal.tokens) if proposal.q[depth, token] < 0.2)
        return shortened(proposal, next(unlikely, len(proposal.tokens)))

    monkeypatch.setattr(ssd_runtime.speculation.draft_model.client, "decode_proposal", by_the_draw)
    assert p_value(engine, truth, replace(UNSURE, mode="sd"), PLAIN) < 1e-6


def test_a_chain_cut_before_an_illegal_draw_is_caught(engine, truth, monkeypatch):
    fitted = ssd_runtime.speculation.grammar.fitted

    def cut(offered, *arguments):
        proposal, origins = fitted(replace(offered, q=None), *arguments)
        drawn = sum(origin <= len(offered.tokens) for origin in origins[1:])
        return replace(proposal, q=offered.q[:drawn] if drawn else None), origins

    monkeypatch.setattr(ssd_runtime.speculation.grammar, "fitted", cut)
    assert p_value(engine, truth, replace(REJECTION, mode="sd", draft_length=4), IN_FORM) < 1e-6


def test_a_tree_verified_as_a_chain_is_caught(engine, truth, monkeypatch):
    """Each node sees the nodes before it, and not only its ancestors."""
    verify = TargetRunner.verify
    monkeypatch.setattr(TargetRunner, "verify", lambda self, *arguments: verify(self, *arguments[:3]))
    assert p_value(engine, truth, TREE, PLAIN) < 1e-6
