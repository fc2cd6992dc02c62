"""Byte tokenizers with chat templates that have the shapes of several families'."""

import json
from pathlib import Path

import tokenizers

from ssd_runtime import ModelSource, SamplingParams
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.requests.outputs import OutputProcessor
from support.checkpoints import END, write_tokenizer

_LIST = "{% if tools %}<|role|>tools\n{{ tools | tojson }}ASK<|end|>{% endif %}"
_TURNS = (
    "{% for m in messages %}<|role|>{{ m.role }}\n{{ m.content }}CALLS<|end|>{% endfor %}<|role|>assistant\n"
)
_EACH = "{% for c in m.tool_calls %}CALL{% endfor %}"
_JSON = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
_XML = (
    "<call={{ c.function.name }}>"
    "{% for key, value in c.function.arguments.items() %}<{{ key }}>{{ value }}</>{% endfor %}</call>"
)


def template(call="", ask="", lists=True, before="", after=""):
    turns = _TURNS.replace("CALLS", call and before + _EACH.replace("CALL", call))
    return _LIST.replace("ASK", ask) * lists + turns + after


_HERMES = f"<tool_call>\n{_JSON}\n</tool_call>"
_ONE_CALL = (
    "{% if m.tool_calls is defined and m.tool_calls | length != 1 %}{{ raise_exception('1') }}{% endif %}"
)
_WITH_ID = (
    "{% if c.id | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}"
    "[TOOL_CALLS][" + _JSON[:-1] + ', "id": "{{ c.id }}"}]'
)
_XML_REGION = {
    "open_pattern": r"\s*<call=(?P<name>\w+)>",
    "close": "</call>",
    "repeats": True,
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</>"},
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}
_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
FAMILIES = {
    "plain": {"chat_template": template(lists=False)},
    "hermes": {"chat_template": template(_HERMES), "added": ["<tool_call>", "</tool_call>"]},
    "thinking": {"chat_template": template(_HERMES, after=_SWITCH), "added": ["</think>"]},
    "opened": {"chat_template": template(lists=False, after="<think>\n"), "added": ["</think>"]},
    "special": {
        "chat_template": template(_HERMES, after=_SWITCH),
        "special": ["<tool_call>", "</tool_call>", "</think>"],
    },
    "llama3": {
        "chat_template": template(_JSON.replace('"arguments"', '"parameters"'), before=_ONE_CALL),
        "special": ["<|python_tag|>"],
    },
    "granite": {"chat_template": template(ask="Use <|tool_call|>."), "special": ["<|tool_call|>"]},
    "mistral": {"chat_template": template(_WITH_ID), "special": ["[TOOL_CALLS]"]},
    "unknown": {"chat_template": template(_XML)},
    "own": {
        "chat_template": template(_XML),
        "response_template": {
            "start_anchor": "assistant\n",
            "fields": {"tool_calls": _XML_REGION, "thinking": {"open": "[T]", "close": "[/T]"}},
        },
    },
}


def family_tokenizer(folder, added=(), special=(), **settings):
    folder = Path(folder)
    write_tokenizer(folder)
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.add_tokens([tokenizers.AddedToken(name, normalized=False) for name in added])
    core.add_special_tokens(list(special))
    core.save(str(folder / "tokenizer.json"))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    (folder / "config.json").write_text("{}")
    return Tokenizer.load(ModelSource(str(folder)))


def deltas(tokenizer, text, cut=lambda: False, stop=(), finished=True):
    """Yields what the engine would if the model wrote this text or these ids, cut wherever `cut()`."""
    ids = [*(tokenizer.encode_rendered(text) if isinstance(text, str) else text), *[END] * finished]
    output = OutputProcessor(SamplingParams(stop=list(stop)), len(ids), {END}, tokenizer.stream(b"x"))
    for token in ids:
        output.push(token)
        if output.finish_reason:
            break
        if cut():
            yield output.take_delta()
    yield output.take_delta(output.result(ids, 0.0, 0, 0))


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


CITY = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [tool("weather", description="The forecast.", parameters=CITY | {"required": ["city"]}), tool("now")]
ASK = [{"role": "user", "content": "Hi"}]
