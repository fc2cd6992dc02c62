import functools
import json
import random

import jsonschema
import numpy as np
import pytest

from ssd_runtime import InputError, StructuredOutputsParams
from ssd_runtime.chat import Chat
from ssd_runtime.chat.grammar import MAX_CALLS
from ssd_runtime.grammar.compiler import GrammarCompiler
from ssd_runtime.grammar.sources import grammar_of
from support.chats import ASK, CITY, TOOLS, deltas, tool
from support.checkpoints import END

SIZE = 288
BODY = '{"name": "weather", "arguments": {"city": "Oslo"}}'
CALL = f"<tool_call>\n{BODY}\n</tool_call>"
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
CALLS = {
    "plain": f"<tool_call>[{BODY}]</tool_call>",
    "hermes": CALL,
    "special": CALL,
    "llama3": BODY.replace("arguments", "parameters"),
    "granite": f"<|tool_call|>[{BODY}]",
    "mistral": f"[TOOL_CALLS][{BODY}]",
}


@pytest.fixture(autouse=True)
def _no_trial(monkeypatch):
    """Skips the child process in which each new grammar is first compiled."""
    monkeypatch.setattr("ssd_runtime.grammar.compiler.tried_grammar", lambda *given: grammar_of(*given[:2]))


@functools.cache
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, SIZE, [END])


def legal_tokens(matcher):
    masks = np.empty((1, SIZE // 32), np.int32)
    matcher.write_masks([], [], masks)
    return np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little")).tolist()


def allows(model, chat, text):
    tokenizer, chats = model
    matcher = compiler(tokenizer).matcher(chats.prompt(chat).structured_outputs)
    for token in [*tokenizer.encode_rendered(text), END]:
        if token not in legal_tokens(matcher):
            return False
        matcher.commit(token)
    return True


@pytest.mark.parametrize("name", [*CALLS, "unknown", "own"])
def test_any_walk_through_the_grammar_is_a_valid_call(family, name):
    def referring(values):
        unit = {"unit": {"$ref": "#/$defs/Unit"}}
        return {"$defs": {"Unit": {"enum": values}}, "properties": unit, "required": ["unit"]}

    schemas = {
        "a": referring(["C", "</tool_call>"]),
        'a" | /.*/ <|end|> é\\': referring([1, '"\n// %json {']),
        "ab": {"type": "object", "properties": {}},
        "b": {},
    }
    tools = [*(tool(key, parameters=schema) for key, schema in schemas.items()), tool("c")]
    tokenizer, chats = family(name)
    prompt = chats.prompt(Chat(ASK, tools, "required"))
    rng, called = random.Random(0), set()
    for _ in range(15):
        matcher, ids = compiler(tokenizer).matcher(prompt.structured_outputs), []
        ids += tokenizer.encode_rendered("".join(prompt.structured_outputs.reasoning or ()))
        matcher.forced_along(ids)
        while (token := rng.choice(legal_tokens(matcher))) != END:
            matcher.commit(token)
            ids.append(token)
        part = prompt.parser().feed(*deltas(tokenizer, ids))
        assert part.tool_calls and not part.content
        for call in part.tool_calls:
            jsonschema.validate(json.loads(call.arguments), schemas.get(call.name, {}))
            assert call.arguments == "{}" or call.name.startswith("a")
            called.add(call.name)
    assert len(called) >= 3


def test_how_many_calls_and_to_what(family):
    model = family("hermes")
    required, named = Chat(ASK, TOOLS, "required"), Chat(ASK, TOOLS, tool("now"))
    assert allows(model, required, "\n".join([CALL, *[NOW] * (MAX_CALLS - 1)]))
    assert not any(allows(model, required, text) for text in ("", "Hi", "\n".join([NOW] * (MAX_CALLS + 1))))
    assert allows(model, named, NOW) and not allows(model, named, CALL)
    for chat in (named, Chat(ASK, TOOLS, "required", parallel_tool_calls=False)):
        assert not allows(model, chat, f"{NOW}\n{NOW}")
    some = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("now")]}}
    assert allows(model, Chat(ASK, TOOLS, some), NOW) and not allows(model, Chat(ASK, TOOLS, some), CALL)


@pytest.mark.parametrize(
    ("parameters", "allowed"),
    [({"properties": {}}, False), ({"type": "object"}, True), ({"additionalProperties": True}, True)],
)
def test_arguments_that_are_not_listed(family, parameters, allowed):
    assert (
        allows(family("hermes"), Chat(ASK, [tool("weather", parameters=parameters)], "required"), CALL)
        == allowed
    )


@pytest.mark.parametrize("name", CALLS)
def test_strict_tools_leave_text_free_and_calls_exact(family, name):
    chat = Chat(ASK, [tool("weather", parameters=CITY, strict=True)])
    assert all(allows(family(name), chat, text) for text in ("", "Hi <b> {\n", '{"a": 1}', CALLS[name]))
    assert not allows(family(name), chat, CALLS[name].replace('"Oslo"', "7"))
    assert family(name)[1].prompt(Chat(ASK, TOOLS)).structured_outputs is None


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("form", "answer"),
    [
        ({"json": {"properties": {"name": {"type": "string"}}, "type": "object"}}, '{"name": "weathers"}'),
        ({"json_object": True}, '{"name": "weather", "age": 1}'),
        ({"choice": ["a/b", '"c"']}, '"c"'),
        ({"regex": "a/\\d+/\n"}, "a/12/\n"),
    ],
)
def test_tools_with_a_format_give_a_call_or_the_format(family, name, form, answer):
    chat = Chat(ASK, TOOLS, structured_outputs=StructuredOutputsParams(**form))
    assert allows(family(name), chat, CALLS[name]) and allows(family(name), chat, answer)
    assert not allows(family(name), chat, "Hi")


def test_a_call_after_reasoning(family):
    required = Chat(ASK, TOOLS, "required")
    assert allows(family("thinking"), required, f"<think>\nHm\n</think>\n\n{CALL}")
    assert allows(family("opened"), required, f"Hm\n</think>\n\n{CALLS['plain']}")
    assert not allows(family("opened"), required, CALLS["plain"])


def test_a_grammar_that_could_match_the_marker_still_waits_for_the_reasoning(family):
    strict = Chat(ASK, [tool("weather", parameters=CITY, strict=True)])
    assert allows(family("thinking"), strict, f"<think>Write <tool_call> next.</think>\n\n{CALL}")
    assert not allows(family("thinking"), strict, f"<think>{CALL}")
    short = Chat(ASK, structured_outputs=StructuredOutputsParams(regex=".{1,30}"))
    assert allows(family("thinking"), short, "<think>Hm</think>Yes") and allows(
        family("thinking"), short, "Yes"
    )
    assert not allows(family("thinking"), short, "<think>Hm</think>")


def test_a_refusal_names_the_tool_whose_schema_is_at_fault(family):
    bad = tool("tag_ticket", parameters={"properties": {"tags": {"uniqueItems": True}}})
    tokenizer, chats = family("hermes")
    with pytest.raises(InputError, match=r"uniqueItems.*tag_ticket") as refusal:
        compiler(tokenizer).matcher(
            chats.prompt(Chat(ASK, [*TOOLS, bad, tool("last")], "required")).structured_outputs
        )
    assert "weather" not in str(refusal.value) and "last" not in str(refusal.value)


def test_tools_that_are_too_large(family):
    with pytest.raises(InputError, match="too large") as refusal:
        family("hermes")[1].prompt(Chat(ASK, [tool("a", parameters={"title": "a" * 300_000})], "required"))
    assert refusal.value.field == "tools"
