import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from ssd_runtime import InputError
from ssd_runtime.checkpoint.files import model_files
from ssd_runtime.checkpoint.tokenizer import Tokenizer, check_pair
from ssd_runtime.spec import ModelSource
from support.checkpoints import END, ROLE, START, THINK, make_checkpoint
from support.saved_forms import edit_json

SMOLLM2 = ModelSource("HuggingFaceTB/SmolLM2-135M-Instruct")
HELLO = [{"role": "user", "content": "hi"}]
TALK = [
    {"role": "system", "content": "Réponds en 日本語 🙂"},
    {"role": "user", "content": "What is {{ 12 * 345 }}?\n\n  <b>&</b>"},
    {"role": "assistant", "content": "4140"},
    {"role": "user", "content": "Sure?"},
]
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Tokenizer.load(ModelSource(make_checkpoint(tmp_path_factory.mktemp("tiny"))))


@pytest.fixture(scope="module")
def smollm2():
    ours = Tokenizer.load(SMOLLM2)
    return ours, tokenizers.Tokenizer.from_file(str(model_files(SMOLLM2).folder / "tokenizer.json"))


def with_settings(folder, **changes):
    edit_json(Path(make_checkpoint(folder), "tokenizer_config.json"), **changes)
    return Tokenizer.load(ModelSource(str(folder)))


def edit_vocabulary(folder, change):
    path = Path(folder, "tokenizer.json")
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
    return ModelSource(str(folder))


def test_the_start_token_is_never_doubled(tiny):
    assert tiny.encode("hi") == tiny.encode("<|start|>hi") == [START, *b"hi"]
    assert tiny.encode("<|start|>" + "long " * 5000) == [START, *b"long " * 5000]
    assert tiny.encode_chat(HELLO) == [START, ROLE, *b"user\nhi", END, ROLE, *b"assistant\n"]


def test_template_arguments_and_text_parts(tiny):
    assert tiny.encode_chat(HELLO, enable_thinking=True) == [*tiny.encode_chat(HELLO), THINK]
    assert tiny.encode_chat(HELLO, add_generation_prompt=False)[-1] == END
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    assert tiny.encode_chat(parts) == tiny.encode_chat(HELLO)


def test_rendering_stops_at_its_limit(tiny):
    text = "<|start|><|role|>user\nhi<|end|><|role|>assistant\n"
    assert tiny.render_chat(HELLO, {}, len(text)) == text
    with pytest.raises(InputError, match=f"over {len(text) - 1} characters"):
        tiny.render_chat(HELLO, {}, len(text) - 1)


def test_real_chats_match_transformers(smollm2):
    theirs = AutoTokenizer.from_pretrained(model_files(SMOLLM2).folder)
    for messages in (HELLO, TALK):
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert smollm2[0].encode_chat(messages) == expected


def test_template_features_match_transformers(tmp_path):
    template = """{{- bos_token }}{% set state = namespace(count=0) %}
    {% if tools is not none %}{{ tools | tojson(indent=2) }}{{ tools | tojson }}{% endif %}
    {% if strftime_now is defined %}{{ strftime_now("%%") }}{% endif %}
    {% for message in messages[::-1] %}
        {% if message.role == "system" %}{% continue %}{% endif %}
        {% set state.count = state.count + 1 %}
        {% generation %}{{ message.content.split("\\n")[0] | trim }}{% endgeneration %}
    {% endfor %}{{ state.count }}{{ missing }}
"""
    make_checkpoint(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(template)
    ours, theirs = Tokenizer.load(ModelSource(str(tmp_path))), AutoTokenizer.from_pretrained(tmp_path)
    for extra in ({}, {"tools": [{"name": "<é>", "about": "a & b"}]}):
        assert ours.encode_chat(TALK, **extra) == theirs.apply_chat_template(TALK, return_dict=False, **extra)


def test_older_ways_to_save_settings(tmp_path):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "{{ bos_token }}<x>"}]
    added = {"260": {"content": "<x>", "special": True, "normalized": False}}
    changes = {"chat_template": named, "bos_token": {"content": "<|start|>"}, "added_tokens_decoder": added}
    assert with_settings(tmp_path, **changes).encode_chat(HELLO) == [START, 260]


def test_a_vocabulary_saved_without_tokenizer_json(tmp_path):
    make_checkpoint(tmp_path)
    tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert Tokenizer.load(ModelSource(str(tmp_path))).encode("hé") == list("hé".encode())


def test_saved_truncation_is_ignored(tmp_path):
    cut = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    source = edit_vocabulary(make_checkpoint(tmp_path), lambda document: document.update(truncation=cut))
    assert len(Tokenizer.load(source).encode("abcdefgh")) == 9


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "one or more"),
        ("hi", "one or more"),
        (["hi"], r"messages\[0\]"),
        ([*HELLO, {"content": "hi"}], r'messages\[1\] must have a "role"'),
        ([{"role": "user"}], '"content"'),
        ([{"role": "user", "content": 3}], '"content"'),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "content part"),
        ([{"role": "wizard", "content": "hi"}], "Unknown role wizard"),
        ([{"role": "user", "content": "\ud800"}], "ud800"),
    ],
)
def test_bad_messages(tiny, messages, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        tiny.encode_chat(messages)
    assert refusal.value.field == "messages"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{% for %}", "is damaged"),
        ("{{ 1 + messages }}", "unsupported operand"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_bad_templates_spoil_chats_only(tmp_path, template, cause):
    tokenizer = with_settings(tmp_path, chat_template=template)
    assert tokenizer.encode("a") == [START, 97]
    with pytest.raises(InputError, match=cause):
        tokenizer.encode_chat(HELLO)


def test_a_damaged_or_absent_tokenizer(tmp_path):
    source = ModelSource(make_checkpoint(tmp_path))
    (tmp_path / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(InputError, match=r"tokenizer\.json"):
        Tokenizer.load(source)
    (tmp_path / "tokenizer.json").unlink()
    assert Tokenizer.find(source) is None
    with pytest.raises(InputError, match="has no tokenizer"):
        Tokenizer.load(source)


def test_a_stream_holds_back_half_a_character(tiny):
    stream = tiny.stream()
    assert [stream.push(token) for token in [*"a🙂".encode(), END, THINK, 9999]] == [
        *["a", "", "", "", "🙂"],
        *["", "<think>", ""],
    ]
    assert (stream.push(0xC3), stream.flush()) == ("", "\N{REPLACEMENT CHARACTER}")
    assert (tiny.token_bytes(0xC3), tiny.token_bytes(END)) == (b"\xc3", b"<|end|>")


@seeded
@given(st.lists(st.integers(0, 300) | st.integers(0, 49200), max_size=30), st.text(max_size=30))
def test_decoding_matches_the_library(smollm2, ids, text):
    ours, theirs = smollm2
    ids += ours.encode(text)
    assert ours.decode(ids) == theirs.decode(ids)


def test_a_sentencepiece_style_vocabulary(tmp_path):
    vocabulary = {"▁a": 0, "b": 1, "<0xC3>": 2, "<0xA9>": 3, "▁": 4}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    d = tokenizers.decoders
    core.decoder = d.Sequence([d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1, 0)])
    core.save(str(Path(make_checkpoint(tmp_path), "tokenizer.json")))
    ours = Tokenizer.load(ModelSource(str(tmp_path)))
    assert ours.decode([0, 1, 0, 4, 2, 3]) == "ab a é"
    assert ours.decode([4, 0, 1]) == core.decode([4, 0, 1])


def test_threads_share_a_tokenizer(smollm2):
    def round_trip(index):
        ids = smollm2[0].encode_chat([{"role": "user", "content": f"naïve {index} " * index}])
        return smollm2[0].decode(ids)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(round_trip, range(100))) == list(map(round_trip, range(100)))


def test_releases_of_one_family_are_a_pair(tmp_path):
    """Qwen pads its vocabularies differently and adds tokens; Llama renames its reserved ones."""

    def next_release(document):
        document["added_tokens"][2]["content"] = "<|reserved|>"
        document["added_tokens"].append(document["added_tokens"][3] | {"id": 260, "content": "</think>"})

    target = ModelSource(make_checkpoint(tmp_path / "target", vocab_size=320))
    draft = edit_vocabulary(make_checkpoint(tmp_path / "draft", vocab_size=272), next_release)
    assert Tokenizer.load(draft).encode("</think>") == [START, 260]
    check_pair(target, draft)
    check_pair(draft, target)


def test_different_tokenizers_are_refused_with_both_named(tmp_path):
    target = ModelSource(make_checkpoint(tmp_path / "big"))
    swapped = edit_vocabulary(
        make_checkpoint(tmp_path / "small"), lambda document: document["model"]["vocab"].update(a=98, b=97)
    )
    with pytest.raises(InputError, match=r"big and the draft .*small have different.*'a' is token 97"):
        check_pair(target, swapped)
    with pytest.raises(InputError, match=r"big and the draft .*SmolLM2"):
        check_pair(target, SMOLLM2)
