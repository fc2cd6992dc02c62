"""Where an output ends, and what a stream shows before it does."""

import pytest

from ssd_runtime import Engine, SamplingParams
from ssd_runtime.requests.outputs import OutputProcessor
from support.checkpoints import END, START, make_checkpoint
from support.decoding import AR, SD, SSD, VARYING, exactly, ids, label, under

PROMPT = "Once upon a time"


@pytest.fixture(scope="module")
def mirror(tiny_target):
    """Every round accepts its whole draft, so most endings fall inside a run."""
    with Engine.from_models(tiny_target, tiny_target, page_size=4, kv_pages=16, max_context=64) as engine:
        yield engine


@pytest.fixture(scope="module")
def free(mirror):
    return under(mirror, AR).generate([PROMPT], exactly(40, logprobs=2))[0]


@pytest.fixture(params=[AR, SD, SSD, *VARYING], ids=label)
def each_mode(mirror, free, request):
    return under(mirror, request.param)


def assert_cut(engine, output, free, length, reason):
    assert (output.token_ids, output.finish_reason) == (free.token_ids[:length], reason)
    assert output.logprobs == free.logprobs[:length]
    assert 1 + output.stats.decode_tokens == length
    assert all(each.tokens - 1 <= each.accepted <= each.tokens for each in output.stats.history)
    strategy = engine.spec.policy.at(1)
    if strategy.proposer == "model" and not strategy.is_tree:
        assert output.stats.accepted == output.stats.drafted < length


def test_max_tokens_is_never_exceeded(each_mode, free):
    for length in range(1, 13):
        (output,) = each_mode.generate([PROMPT], exactly(length, logprobs=2))
        assert_cut(each_mode, output, free, length, "length")


def test_a_stop_token_inside_a_run(each_mode, free):
    for token in free.token_ids[:12]:
        length = free.token_ids.index(token) + 1
        for cap in (length, 40):
            (output,) = each_mode.generate([PROMPT], exactly(cap, logprobs=2, stop_token_ids=[token]))
            assert_cut(each_mode, output, free, length, "stop")
            assert output.text == each_mode.tokenizer.decode(free.token_ids[: length - 1])


def test_a_stop_string_inside_a_run(each_mode, free):
    letters = [token for token in dict.fromkeys(free.token_ids) if 32 < token < 127]
    assert len(letters) > 4
    for token in letters:
        params = exactly(40, logprobs=2, stop=["never said", chr(token)])
        deltas = list(each_mode.stream(PROMPT, params))
        output = deltas[-1].output
        assert_cut(each_mode, output, free, free.token_ids.index(token) + 1, "stop")
        assert output.text == "".join(delta.text for delta in deltas) == free.text.split(chr(token))[0]
        assert [each for delta in deltas for each in delta.logprobs] == output.logprobs


def test_min_tokens_holds_back_an_end_at_every_position(each_mode, free):
    stops = free.token_ids[:6]
    for least in range(1, 8):
        (output,) = each_mode.generate([PROMPT], exactly(40, min_tokens=least, stop_token_ids=stops))
        assert len(output.token_ids) > least
        assert not set(output.token_ids[:least]) & set(stops)
    at_once = exactly(40, min_tokens=3, stop_token_ids=[free.token_ids[3]])
    assert ids(each_mode.generate([PROMPT], at_once)) == [free.token_ids[:4]]


def test_the_models_own_end_token(tmp_path, tiny_target, free):
    model = make_checkpoint(tmp_path, like=tiny_target, eos_token_id=[END, free.token_ids[2]])
    with Engine.from_models(model, model, mode="sd", draft_length=5) as engine:
        ended, ignored = engine.generate(
            [PROMPT] * 2, [SamplingParams(max_tokens=9, temperature=0, logprobs=2), exactly(9)]
        )
    assert_cut(engine, ended, free, 3, "stop")
    assert ignored.token_ids == free.token_ids[:9]


@pytest.mark.parametrize("strategy", [SD, SSD, *VARYING], ids=label)
@pytest.mark.parametrize("length", [4, 8, 57, 61, 63])
def test_a_request_fills_the_context_and_the_whole_pool(mirror, strategy, length):
    prompt = [7] * length
    (expected,) = under(mirror, AR).generate([prompt], exactly(None))
    assert (len(expected.token_ids), expected.finish_reason) == (64 - length, "length")
    under(mirror, strategy)
    for cached in (0, (length - 1) // 4 * 4):
        (output,) = mirror.generate([prompt], exactly(1000))
        assert (output.token_ids, output.stats.cached_tokens) == (expected.token_ids, cached)


def test_unseeded_requests_differ_and_seeded_ones_repeat(each_mode):
    unseeded = ids(each_mode.generate([PROMPT] * 4, exactly(30, temperature=2)))
    assert len(set(map(tuple, unseeded))) == 4
    seeded = ids(each_mode.generate([PROMPT] * 3, [exactly(30, temperature=2, seed=n) for n in (5, 6, 5)]))
    assert seeded[0] == seeded[2] != seeded[1]


def test_a_chat_has_one_start_token(mirror):
    (output,) = mirror.chat([{"role": "user", "content": "hello"}], exactly(1))
    assert output.prompt_token_ids.count(START) == 1


def shown(tokenizer, text, **settings):
    """The text of each delta, when the tokens are the bytes of `text`."""
    tokens = list(text.encode())
    processor = OutputProcessor(
        SamplingParams(max_tokens=None, **settings), len(tokens), (), tokenizer.stream()
    )
    pieces = []
    while not processor.finish_reason:
        processor.push(tokens[len(pieces)])
        pieces.append(processor.take_delta().text)
    return pieces, processor.finish_reason


def test_a_stream_never_splits_a_character(mirror):
    assert shown(mirror.tokenizer, "aé🙂") == (["a", "", "é", "", "", "", "🙂"], "length")


def test_a_stream_holds_back_only_what_may_start_a_stop_string(mirror):
    assert shown(mirror.tokenizer, "xaaab!", stop="aab") == (["x", "", "", "a", ""], "stop")
    assert shown(mirror.tokenizer, "abxab", stop="abc") == (["", "", "abx", "", "ab"], "length")
    assert shown(mirror.tokenizer, "1abc", stop=["bc", "abc"]) == (["1", "", "", ""], "stop")


def test_a_stop_string_counts_only_after_min_tokens(mirror):
    pieces, reason = shown(mirror.tokenizer, "a.b.c.d", stop=".", min_tokens=4)
    assert ("".join(pieces), reason) == ("a.b.c", "stop")


def test_the_text_searched_for_stop_strings_does_not_grow(mirror):
    processor = OutputProcessor(SamplingParams(stop="aaab"), 10**6, (), mirror.tokenizer.stream())
    for _ in range(5000):
        processor.push(ord("a"))
    assert processor.take_delta().text == "a" * 4997
    assert processor._held == "aaa"
