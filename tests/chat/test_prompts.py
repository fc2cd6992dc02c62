import json
import re

import pytest

from ssd_runtime import InputError, StructuredOutputsParams
from ssd_runtime.chat import Chat, ChatFormat, from_response_format
from support.chats import ASK, FAMILIES, TOOLS, family_tokenizer, template, tool

CALLS = [
    {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}},
    {"id": "b", "type": "function", "function": {"name": "now", "arguments": ""}},
]
HISTORY = [
    *ASK,
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "Noon"}]},
]
OSLO, NOW = '{"name": "weather", "arguments": {"city": "Oslo"}}', '{"name": "now", "arguments": {}}'
RESULTS = (
    "<|role|>user\n<tool_response>\nRain\n</tool_response>\n\n<tool_response>\nNoon\n</tool_response><|end|>"
)


def test_each_format_is_found(family):
    assert {name: family(name)[1].tool_format for name in FAMILIES} == {
        **dict.fromkeys(["plain", "opened", "unknown"], "described"),
        **dict.fromkeys(["hermes", "thinking", "special"], "hermes"),
        **{"llama3": "llama3", "granite": "granite", "mistral": "mistral", "own": "response_template"},
    }


@pytest.mark.parametrize(
    ("changes", "cause"), [({}, "unknown format"), ({"response_template": {"fields": 3}}, "cannot be used")]
)
def test_a_format_that_cannot_be_read_is_reported(tmp_path, caplog, changes, cause):
    ChatFormat(family_tokenizer(tmp_path, **FAMILIES["unknown"], **changes))
    assert cause in caplog.text and "described" in caplog.text


@pytest.mark.parametrize("name", FAMILIES)
def test_a_chat_without_tools_renders_as_the_template_does(family, name):
    tokenizer, chats = family(name)
    talk = [*ASK, {"role": "assistant", "content": " a ", "reasoning_content": "b"}, *ASK]
    for chat in (Chat(talk), Chat(talk, TOOLS, "none")):
        prompt = chats.prompt(chat)
        assert (prompt.text, prompt.structured_outputs) == (tokenizer.render_chat(talk, {}), None)


def test_a_template_gets_the_tools_and_arguments_as_objects(family):
    text = family("hermes")[1].prompt(Chat(HISTORY, TOOLS)).text
    assert json.dumps(TOOLS) in text and OSLO in text and NOW in text
    assert "<|role|>tool\nRain<|end|><|role|>tool\nNoon<|end|>" in text


def test_a_template_without_tools_gets_them_as_text(family):
    chats = family("plain")[1]
    text = chats.prompt(Chat([{"role": "system", "content": "Be kind."}, *HISTORY], TOOLS)).text
    assert (
        text.startswith("<|role|>system\nBe kind.\n\nYou have these")
        and json.dumps(TOOLS[0]["function"]) in text
    )
    turns = f"assistant\n<tool_call>[{OSLO}, {NOW}]</tool_call><|end|>{RESULTS}"
    assert turns in text and turns in chats.prompt(Chat(HISTORY)).text


def test_calls_that_a_template_would_drop_or_refuse(family):
    assert (
        f"<|tool_call|>[{OSLO}, {NOW}]<|end|><|role|>tool"
        in family("granite")[1].prompt(Chat(HISTORY, TOOLS)).text
    )
    empty = {"role": "assistant", "content": "Well", "tool_calls": []}
    text = family("llama3")[1].prompt(Chat([*HISTORY, empty, *ASK], TOOLS)).text
    assert f"{OSLO}<|end|><|role|>assistant\n{NOW}".replace("arguments", "parameters") in text


def test_a_template_that_refuses_system_messages(tmp_path):
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    chats = ChatFormat(family_tokenizer(tmp_path, chat_template=refusing + template(lists=False)))
    assert chats.prompt(Chat(ASK, TOOLS)).text.startswith("<|role|>user\nYou have these")


def test_a_template_named_tool_use(tmp_path):
    named = {"default": FAMILIES["plain"], "tool_use": FAMILIES["hermes"]}
    listed = [{"name": name, "template": each["chat_template"]} for name, each in named.items()]
    chats = ChatFormat(family_tokenizer(tmp_path, chat_template=listed))
    assert json.dumps(TOOLS) in chats.prompt(Chat(ASK, TOOLS)).text
    assert OSLO in chats.prompt(Chat(HISTORY)).text


def test_a_model_without_a_template(tmp_path):
    chats = ChatFormat(family_tokenizer(tmp_path, chat_template=None))
    with pytest.raises(InputError, match="no chat template"):
        chats.prompt(Chat(ASK, TOOLS))


@pytest.mark.parametrize(
    ("name", "kwargs", "markers"),
    [
        ("thinking", {}, ("<think>", "</think>")),
        ("thinking", {"enable_thinking": False}, None),
        ("opened", {}, ("", "</think>")),
        ("hermes", {}, None),
    ],
)
def test_a_grammar_waits_for_the_reasoning(family, name, kwargs, markers):
    form = StructuredOutputsParams(json_object=True)
    for chat in ({"structured_outputs": form}, {"tools": TOOLS, "tool_choice": "required"}):
        prompt = family(name)[1].prompt(Chat(ASK, template_kwargs=kwargs, **chat))
        assert prompt.structured_outputs.reasoning == markers


def history_with(calls):
    return {"messages": [{"role": "assistant", "content": "", "tool_calls": calls}]}


@pytest.mark.parametrize(
    ("fields", "field", "cause"),
    [
        ({"tools": "weather"}, "tools", "a list"),
        ({"tools": [{"type": "custom"}]}, "tools", "'custom'"),
        ({"tools": [{"name": "weather"}]}, "tools", r"tools\[0\] must be"),
        ({"tools": [tool("")]}, "tools", "printable"),
        ({"tools": [tool("a"), tool("a")]}, "tools", "Two tools"),
        ({"tools": [tool("a", parameters=[])]}, "tools", "JSON schema"),
        ({"tools": [tool("a", parameters={"type": "array"})]}, "tools", '"object"'),
        ({"tools": [tool("a", description="\ud800")]}, "tools", "not JSON"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice", "must be"),
        ({"tools": TOOLS, "tool_choice": tool("climate")}, "tool_choice", "'climate'"),
        ({"tools": TOOLS, "template_kwargs": {"tools": []}}, "chat_template_kwargs", "'tools'"),
        ({"parallel_tool_calls": 0}, "parallel_tool_calls", "true or false"),
        (history_with("a"), "messages", "a list"),
        (history_with([{"id": "a"}]), "messages", '"name"'),
        (history_with([tool("a", arguments=3)]), "messages", "JSON object"),
    ],
)
def test_bad_chats(fields, field, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        Chat(**{"messages": ASK} | fields)
    assert refusal.value.field == field


def test_response_formats():
    assert from_response_format(None) is from_response_format({"type": "text"}) is None
    assert from_response_format({"type": "json_object"}).json_object
    given = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "integer"}}}
    assert from_response_format(given).json == '{"type": "integer"}'
    misplaced = {"type": "json_object", "json_schema": given["json_schema"]}
    for bad in (
        "json",
        misplaced,
        {"type": "json_schema"},
        {"type": "json_schema", "json_schema": {"schema": 3}},
    ):
        with pytest.raises(InputError, match="response_format must be"):
            from_response_format(bad)


@pytest.mark.parametrize("tools", [TOOLS, []])
def test_a_template_that_takes_only_short_ids_gets_them(family, tools):
    call = {"id": "call_" + 24 * "a", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Noon"}
    chat = Chat([*ASK, {"role": "assistant", "content": None, "tool_calls": [call]}, result], tools)
    assert re.search(r'\[TOOL_CALLS\].*"id": "[0-9a-f]{9}"', family("mistral")[1].prompt(chat).text)
