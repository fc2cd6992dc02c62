import json
import random

import pytest

from ssd_runtime.chat import Chat
from support.chats import ASK, FAMILIES, TOOLS, deltas

OSLO = ("weather", {"city": "Oslo"})
NOW = ("now", {})
BODY = '{"name": "weather", "arguments": {"city": "Oslo"}}'
LLAMA = BODY.replace("arguments", "parameters")
CALL = f"<tool_call>\n{BODY}\n</tool_call>"
OTHER = '<tool_call>{"name": "now"}</tool_call>'


def parse(prompt, stream):
    parser = prompt.parser()
    parts = [parser.feed(delta) for delta in stream]
    calls = [(call.name, json.loads(call.arguments.encode())) for part in parts for call in part.tool_calls]
    content, reasoning = "".join(p.content for p in parts), "".join(p.reasoning for p in parts)
    return content, reasoning, calls, parser.reasoning_tokens


def reply(model, text, chat=None, **options):
    """Returns the content, reasoning and calls, which must be the same whole and token by token."""
    tokenizer, chats = model
    prompt = chats.prompt(chat or Chat(ASK, TOOLS))
    whole = parse(prompt, deltas(tokenizer, text, **options))
    assert parse(prompt, deltas(tokenizer, text, lambda: True, **options)) == whole
    return whole[:3]


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", CALL, "", [OSLO]),
        ("hermes", f"Let me see.\n\n{CALL}\n{OTHER}\n", "Let me see.", [OSLO, NOW]),
        ("hermes", f"A\n{CALL}\nB", "A\nB", [OSLO]),
        ("hermes", f"<tool_call>x</tool_call>{OTHER}", "<tool_call>x</tool_call>", [NOW]),
        ("hermes", f"{CALL}\n{CALL[:30]}", f"\n{CALL[:30]}", [OSLO]),
        ("hermes", CALL.replace("Oslo", r"\"</tool_call>"), "", [("weather", {"city": '"</tool_call>'})]),
        ("hermes", CALL.replace("Oslo", r"\ud800é"), "", [("weather", {"city": "\ud800é"})]),
        ("hermes", r'<tool_call>{"name": "now", "arguments": "{}"}', "", [NOW]),
        ("plain", f"<tool_call>[{BODY}, {BODY}]</tool_call>", "", [OSLO, OSLO]),
        ("special", f"Well. {CALL}", "Well.", [OSLO]),
        ("llama3", f"\n{LLAMA}", "", [OSLO]),
        ("llama3", f'<|python_tag|>{{"type": "function", {LLAMA[1:]}', "", [OSLO]),
        ("granite", f'<|tool_call|>[{BODY}, {{"name": "now", "arguments": {{}}}}]', "", [OSLO, NOW]),
        ("granite", f"<tool_call>[{BODY}]", "", [OSLO]),
        ("mistral", f'[TOOL_CALLS][{BODY[:-1]}, "id": "abc123def"}}]', "", [OSLO]),
        (
            "own",
            "Hm <call=weather><city>7</><days>2</></call>",
            "Hm",
            [("weather", {"city": "7", "days": 2})],
        ),
        ("unknown", CALL, "", [OSLO]),
    ],
)
def test_calls(family, name, text, content, calls):
    assert reply(family(name), text) == (content, "", calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", f" Look:\n{CALL[:40]}"),
        ("hermes", CALL.replace("weather", "climate") + "\n"),
        ("hermes", CALL.replace('"Oslo"', "NaN")),
        ("hermes", CALL.replace('{"city": "Oslo"}', "[1]")),
        ("hermes", '<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>'),
        ("hermes", "<tool_call>[]</tool_call><tool_call>3</tool_call><tool_call></tool_call>"),
        ("hermes", "<tool_call>" + "[" * 3000),
        ("hermes", "  1 <tool_ca"),
        ("plain", "\n \n"),
        ("special", f"Well. {CALL[:40]}"),
        ("llama3", f"Write {LLAMA}"),
        ("llama3", '{"name": "Ada", "age": 36}'),
        ("granite", "So <|tool_call|>[{"),
        ("thinking", " <thin"),
        ("thinking", "\nNo <think>here</think>\n"),
    ],
)
def test_what_does_not_parse_is_the_output_text(family, name, text):
    (whole,) = deltas(family(name)[0], text, finished=False)
    assert reply(family(name), text, finished=False) == (whole.text, "", [])


def test_a_special_token_that_is_spelled_out_stays_in_the_text(family):
    assert reply(family("granite"), b"<|tool_call|> is a token")[0] == "<|tool_call|> is a token"


def test_stop_strings(family):
    assert reply(family("hermes"), f"{CALL}more", stop=["</tool_call>"]) == ("", "", [OSLO])
    assert reply(family("hermes"), CALL, stop=["Oslo"]) == (CALL.split("Oslo")[0], "", [])
    assert reply(family("granite"), f"a b<|tool_call|>[{BODY}]", stop=["b["]) == ("a ", "", [])
    assert reply(family("granite"), f"a<|tool_call|>[{BODY}]", stop=["a[x"]) == ("a", "", [OSLO])
    assert reply(family("granite"), f"a<|tool_call|>[{BODY}]", stop=["<|tool_call|>"]) == ("a", "", [])


def test_the_choice_limits_the_calls(family):
    model, text = family("hermes"), CALL + OTHER
    only_now = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert reply(model, text, Chat(ASK, TOOLS, parallel_tool_calls=False)) == ("", "", [OSLO])
    assert reply(model, text, Chat(ASK, TOOLS, "none")) == (text, "", [])
    assert reply(model, text, Chat(ASK, TOOLS, only_now)) == (CALL, "", [NOW])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("thinking", "<think>\nA\n\nB\n</think>\n\n Yes\n", (" Yes\n", "A\n\nB", [])),
        ("thinking", f"\n<think>{CALL}</think>\n\n{OTHER}", ("", CALL, [NOW])),
        ("thinking", "<think>\nCut </thi", ("", "Cut </thi", [])),
        ("thinking", "<think>\n\n</think>\n\nYes</think>", ("Yes</think>", "", [])),
        ("opened", "Hm\n</think>\n\nYes", ("Yes", "Hm", [])),
        ("special", f"<think>Hm</think>{CALL}", ("", "Hm", [OSLO])),
        ("own", "[T]Hm[/T]Yes", ("Yes", "Hm", [])),
        ("hermes", "<think>Hm</think>Yes", ("<think>Hm</think>Yes", "", [])),
    ],
)
def test_reasoning(family, name, text, expected):
    assert reply(family(name), text) == expected


def test_reasoning_that_the_prompt_has_closed(family):
    chat = Chat(ASK, template_kwargs={"enable_thinking": False})
    assert reply(family("thinking"), "<think>a</think>b", chat) == ("<think>a</think>b", "", [])


def test_reasoning_tokens_include_the_markers(family):
    tokenizer, chats = family("thinking")
    prompt = chats.prompt(Chat(ASK))
    assert parse(prompt, deltas(tokenizer, "<think>é!</think>Yes"))[3] == 5
    assert parse(prompt, deltas(tokenizer, "Yes"))[3] == 0


@pytest.mark.parametrize(("name", "tools"), [("plain", ()), ("hermes", TOOLS), ("llama3", TOOLS)])
def test_text_is_not_held_back(family, name, tools):
    tokenizer, chats = family(name)
    parser = chats.prompt(Chat(ASK, tools)).parser()
    assert [parser.feed(delta).content for delta in deltas(tokenizer, 'a{"b', lambda: True)] == [*'a{"b', ""]


@pytest.mark.parametrize("name", FAMILIES)
def test_any_cutting_gives_the_same_reply(family, name):
    tokenizer, chats = family(name)
    prompt, rng = chats.prompt(Chat(ASK, TOOLS)), random.Random(name)
    pieces = [CALL, OTHER, BODY, LLAMA, f"<|tool_call|>[{BODY}]", "<call=now></call>", "<think>", "</think>"]
    pieces += [f"[TOOL_CALLS][{BODY}]"]
    pieces += ["[T]", "[/T]", "<tool_call>", "</tool_call>", "<|role|>", "\n", "\n", " ", "é", '"', "word"]
    calls = 0
    for _ in range(100):
        text = "".join(
            each[: rng.choice([None, None, 4])] for each in rng.choices(pieces, k=rng.randint(1, 6))
        )
        text = rng.choice(["", "", "<think>a</think>"]) + text
        options = {"stop": rng.choice([[], ["\nw", "}\n<"], ["> "]]), "finished": rng.random() < 0.5}
        (delta,) = deltas(tokenizer, text, **options)
        whole = parse(prompt, [delta])
        assert parse(prompt, deltas(tokenizer, text, lambda: rng.random() < 0.4, **options)) == whole, text
        calls += len(whole[2])
        if not whole[2] and not whole[3]:
            assert whole[0] == delta.text
    assert calls
