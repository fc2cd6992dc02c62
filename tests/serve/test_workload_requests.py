"""A workload's row is the request that the server runs, in the search and under `bench against=`."""

import json
from unittest import mock

import pytest

from ssd_runtime import Engine
from ssd_runtime.frozen import freeze, write_frozen
from ssd_runtime.hardware.defaults import default_spec
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import ModelSource
from ssd_tune.workloads import WorkloadSettings, load_workload
from ssd_tune.workloads.fitting import tokenize_workload
from ssd_tune.workloads.reading import read_rows
from support.serving import serving, wait_until

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 9}}, "required": ["n"]}
FUNCTION = {"name": "look", "description": "Looks.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
USER = {"role": "user", "content": "Why?"}
CALL = {"name": "look", "arguments": '{"n":7}'}
HISTORY = [
    {
        "role": "developer",
        "content": [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Do."}],
    },
    USER,
    {
        "role": "assistant",
        "reasoning_content": "Hm.",
        "tool_calls": [{"id": "a", "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": "a", "content": "8"},
]
CHATS = [
    {"messages": [USER]},
    {"messages": [USER], "tools": TOOLS},
    {"messages": HISTORY},
    {"messages": HISTORY, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    {"messages": [USER], "tools": TOOLS, "response_format": FORMAT},
    {"messages": [USER], "response_format": FORMAT, "chat_template_kwargs": {"enable_thinking": True}},
    {"messages": [USER], "structured_outputs": {"choice": ["a", "b"]}, "reasoning_effort": "low"},
]
FLAT = {"type": "function", **FUNCTION}
ITEMS = [
    {"role": "developer", "content": "Be brief."},
    USER,
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Let me look."}]},
    *({"type": "function_call", "call_id": each, **CALL} for each in "ab"),
    {"role": "assistant", "content": "Soon."},
    {"type": "reasoning", "summary": []},
    {"type": "function_call", "call_id": "c", **CALL},
    *({"type": "function_call_output", "call_id": each, "output": "8"} for each in "abc"),
]
RESPONSES = [
    {
        "instructions": "Help.",
        "input": ITEMS,
        "tools": [FLAT],
        "tool_choice": {"type": "function", "name": "look"},
    },
    {
        "input": "Why?",
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
    },
    {
        "input": [USER],
        "tools": [FLAT | {"strict": True}, {"type": "function", "name": "wait"}],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "look"}],
        },
    },
]


@pytest.fixture(scope="module")
def served(tiny_target):
    """A server, and the prompts and grammars that have reached its engine."""
    engine, seen = Engine.from_models(tiny_target, max_batch=2, max_context=2048), []
    submit = engine.submit

    def recording(prompts, params, deliver):
        seen.extend((list(ids), each.structured_outputs) for ids, each in zip(prompts, params, strict=True))
        return submit(prompts, params, deliver)

    with mock.patch.object(engine, "submit", recording), serving(lambda: engine) as site:
        wait_until(lambda: site.ask("/ready")[0] == 200)
        yield site, engine.tokenizer, seen


@pytest.mark.parametrize("body", CHATS + RESPONSES)
def test_a_row_has_the_servers_ids_and_grammar(served, tmp_path, body):
    site, tokenizer, seen = served
    path, cap = ("responses", "max_output_tokens") if "input" in body else ("chat/completions", "max_tokens")
    status, answer = site.ask(f"/v1/{path}", body | {cap: 1})
    assert status == 200, answer
    (tmp_path / "row.jsonl").write_text(json.dumps(body))
    (prompt,) = (row.request.prompt for row in read_rows(tmp_path / "row.jsonl", WorkloadSettings()))
    assert prompt.encode(tokenizer) == seen[-1]


@pytest.mark.parametrize("chat", [True, False])
def test_bench_sends_the_other_server_the_same_constraint(cli, served, tiny_target, tmp_path, chat):
    site, _, seen = served
    path, more = tmp_path / "rows.jsonl", {"response_format": FORMAT} | ({"tools": TOOLS} if chat else {})
    path.write_text("".join(json.dumps({"prompt": f"Why {n}?", **more}) + "\n" for n in range(8)))
    spec = default_spec(ModelSource(tiny_target), None, Policy.always(Strategy()), max_batch=2)
    write_frozen(freeze(spec), tmp_path / "tuned.json")
    words = (
        f"workload.path={path}",
        f"workload.chat={chat}",
        "workload.max_tokens=4",
        "workload.concurrency=2",
    )
    seen.clear()
    result = cli("bench", tmp_path / "tuned.json", *words, "rounds=2", f"against={site.url}", "json=true")
    assert result.status == 0, result.err
    prompts = tokenize_workload(load_workload(path=path, chat=chat), spec.target)
    assert prompts.grammars[-1]
    assert all(each in seen for each in zip(prompts.held_out, prompts.grammars[-2:], strict=True))
    assert [grammar for _, grammar in seen[-8:]] == [
        prompts.grammars[-1]
    ] * 8  # the traffic, after the rounds
    assert "every contender stopped at the end token" in str(result.json["notes"])
