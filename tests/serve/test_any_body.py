"""No request gives a 500: each is served, or refused in OpenAI's error body."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssd_tune.serve.bodies import ChatBody, CompletionBody

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
HUGE = [2**31, 2**63, 2**64, -(2**63) - 1, 10**400, 10**4300 - 1, 1e308, 5e-324, 1e-45, -0.0]
texts = st.text(max_size=8) | st.sampled_from(["\ud800", "a\udfff", "\0", "{{ 1 }}", "<|end|>", "x" * 300])
small = st.integers(-2, 9)
scalars = st.none() | st.booleans() | small | st.floats(-2, 2) | st.floats() | st.sampled_from(HUGE) | texts
nested = st.sampled_from([50, 190, 300]).map(lambda depth: json.loads("[" * depth + "]" * depth))
anything = st.recursive(
    scalars | nested,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)
# Mostly of the right shape, or the first check would be the only one reached.
ids = st.lists(st.integers(0, 259) | st.sampled_from([-1, *HUGE[:6]]), max_size=4)
parts = st.fixed_dictionaries({"type": st.sampled_from(["text", "refusal"]) | anything, "text": texts})
messages = st.fixed_dictionaries(
    {
        "role": st.sampled_from(["user", "assistant", "developer"]),
        "content": texts | st.lists(parts) | anything,
    },
    optional={"name": texts, "refusal": texts},
)
variables = st.sampled_from(
    ["bos_token", "eos_token", "enable_thinking", "messages", "self", "raise_exception", "tools"]
)
shapes = {
    "prompt": texts | ids | st.lists(texts, max_size=12) | st.lists(ids, max_size=3),
    "messages": st.lists(messages, min_size=1, max_size=2),
    "chat_template_kwargs": st.dictionaries(variables | texts, anything, max_size=2),
    "stop": st.lists(texts, max_size=2),
    "stop_token_ids": ids,
    "stream_options": st.dictionaries(st.just("include_usage") | texts, scalars, max_size=1),
}
header_names = ["Authorization", "Content-Type", "Content-Encoding", "Origin", "Expect", "X-Forwarded-For"]
header_values = st.text(st.characters(min_codepoint=33, max_codepoint=255, exclude_characters="\x7f"))
headers = st.dictionaries(st.sampled_from(header_names), header_values, max_size=2)


@st.composite
def bodies(draw, kind):
    body = {"prompt": "x"} if kind is CompletionBody else {"messages": [{"role": "user", "content": "x"}]}
    body |= {"max_tokens": 2, "stream": draw(st.booleans())}
    names = st.sampled_from(sorted(kind.model_fields))
    shaped = st.sampled_from(sorted(shapes.keys() & kind.model_fields))
    body |= {name: draw(shapes[name]) for name in draw(st.lists(shaped, max_size=2))}
    body |= draw(st.dictionaries(names, small | st.booleans() | st.sampled_from(HUGE), max_size=2))
    return body | draw(
        st.dictionaries(names | st.sampled_from(sorted(kind.no_op_values)) | texts, anything, max_size=1)
    )


def assert_served_or_refused(status, answer):
    if status != 200:
        assert 400 <= status < 500 and answer["error"]["message"]
    elif isinstance(answer, str):
        assert answer.endswith("data: [DONE]\n\n") and 'data: {"error"' not in answer
    else:
        assert answer["choices"]


@pytest.mark.parametrize(
    ("path", "kind"), [("/v1/completions", CompletionBody), ("/v1/chat/completions", ChatBody)]
)
@seeded
@given(data=st.data(), headers=headers)
def test_any_fields(site, path, kind, data, headers):
    assert_served_or_refused(*site.ask(path, data.draw(bodies(kind)), headers))


@settings(seeded, max_examples=100)
@given(at=st.integers(0, 40), length=st.integers(0, 3), noise=st.binary(max_size=4))
def test_any_damage_to_the_bytes(site, at, length, noise):
    body = b'{"prompt": ["a\\u00e9"], "max_tokens": 2}'
    assert_served_or_refused(*site.ask("/v1/completions", body[:at] + noise + body[at + length :]))
