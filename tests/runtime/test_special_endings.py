"""Endings that involve special tokens, and requests with no seed."""

import pytest
import torch

from ssd_runtime import Engine, SamplingParams
from ssd_runtime.requests.outputs import OutputProcessor
from support.checkpoints import END, ROLE, START, VOCABULARY, make_checkpoint
from support.decoding import AR, SD, SSD, under
from support.saved_forms import edit_json, edit_tensors

ANSWER = [*b"ab", ROLE, *b"cd", START, *b"e", END, *b"fg"]


def recite(tensors):
    """Makes the model answer "?" with ANSWER."""
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            tensor.zero_()
    for axis, (token, following) in enumerate(zip([ord("?"), *ANSWER], ANSWER, strict=False)):
        tensors["model.embed_tokens.weight"][token] = torch.eye(64)[axis]
        tensors["lm_head.weight"][following, axis] = 3


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Only its tokenizer names END as an end token. It is its own draft, so endings fall inside runs."""
    folder = tmp_path_factory.mktemp("reciter")
    edit_tensors(make_checkpoint(folder, eos_token_id=VOCABULARY - 1), recite)
    edit_json(folder / "generation_config.json", eos_token_id=0)
    with Engine.from_models(folder, folder, max_context=64, kv_pages=16) as engine:
        yield engine


@pytest.mark.parametrize("strategy", [AR, SD, SSD], ids=lambda each: each.mode)
def test_special_tokens_end_an_answer(engine, strategy):
    for settings, length, text, reason in [
        ({}, 8, "abcde", "stop"),
        ({"ignore_eos": True}, 10, "abcdefg", "length"),
        ({"stop": "<|role|>"}, 3, "ab", "stop"),
        ({"stop": "<|role|>", "max_tokens": 3}, 3, "ab", "stop"),
        ({"stop": "<|role|>", "min_tokens": 3}, 8, "abcde", "stop"),
        ({"stop": "b<|role|>"}, 3, "a", "stop"),
        ({"stop": "<|role|>c"}, 4, "ab", "stop"),
        ({"stop": "b<|role|>cd<|start|>e"}, 7, "a", "stop"),
        ({"stop": "e<|end|>"}, 8, "abcd", "stop"),
        ({"stop": "<|end|>", "ignore_eos": True}, 8, "abcde", "stop"),
        ({"stop": ["b<|role|>x", "role", "|"]}, 8, "abcde", "stop"),
        ({"stop": ["<|role|>x", "bc"]}, 4, "a", "stop"),
    ]:
        params = SamplingParams(**{"max_tokens": 10, "temperature": 0} | settings)
        deltas = list(under(engine, strategy).stream("?", params))
        output = deltas[-1].output
        assert (output.token_ids, output.text, output.finish_reason) == (ANSWER[:length], text, reason)
        assert "".join(delta.text for delta in deltas) == text


def test_min_tokens_holds_back_the_tokenizers_end_token(engine):
    (output,) = engine.generate("?", SamplingParams(max_tokens=9, min_tokens=9, temperature=0))
    assert output.token_ids[:7] == ANSWER[:7] and END not in output.token_ids


@pytest.mark.parametrize(("tokens", "text"), [([*b"a<|role|>"], "a"), ([*b"a\xc3", ROLE], "a\ufffd")])
def test_a_special_stop_that_is_spelled_out_or_follows_half_a_character(engine, tokens, text):
    processor = OutputProcessor(SamplingParams(stop="<|role|>"), 99, (), engine.tokenizer.stream())
    for token in tokens:
        processor.push(token)
    assert (processor.take_delta().text, processor.finish_reason) == (text, "stop")


def test_a_seed_of_minus_one_is_no_seed(engine):
    def answers(seed):
        params = SamplingParams(max_tokens=16, temperature=1000, seed=seed, ignore_eos=True)
        return {tuple(output.token_ids) for output in engine.generate(["?", "?"], params)}

    assert (len(answers(-1)), len(answers(-2))) == (2, 1)
