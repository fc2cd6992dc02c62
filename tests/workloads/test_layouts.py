"""Each known layout gives its whole prompt and names the fields read. Other text is named in a warning."""

import csv
import json

import numpy as np
import pytest

from ssd_tune.workloads import load_workload

pytestmark = pytest.mark.filterwarnings("error")
USER = {"role": "user", "content": "Why is it $?"}
PLAIN = (("user", "Why is it $?"),)
BRIEF = (("system", "Be brief."), *PLAIN)
TASK = (("user", "Answer.\n\nWhy is it $?"),)
PARTS = [{"type": "input_text", "text": "Why is it $?"}]
SPEAKERS = {"human": "Look.", "function_call": "{}", "observation": "7", "gpt": "It is 7."}


def load(tmp_path, row, suffix="jsonl", cell=json.dumps, **settings):
    """Loads two copies of the row, with `$` made 1 in one and 2 in the other."""
    rows = [json.loads(json.dumps(row).replace("$", number)) for number in "12"]
    with (tmp_path / f"a.{suffix}").open("w", newline="") as file:
        if suffix == "csv":
            cells = ([v if isinstance(v, str) else cell(v) for v in each.values()] for each in rows)
            csv.writer(file).writerows([row, *cells])
        else:
            file.write("\n".join(map(json.dumps, rows)))
    return load_workload(path=tmp_path / f"a.{suffix}", **settings)


def assert_turns(workload, turns):
    expected = [tuple((role, text.replace("$", number)) for role, text in turns) for number in "12"]
    assert sorted(prompt.turns for prompt in workload.prompts) == expected


LAYOUTS = {
    "openai-batch": ({"custom_id": "r-$", "body": {"messages": [USER]}}, PLAIN, "body.messages"),
    "anthropic-batch": (
        {
            "custom_id": "r-$",
            "params": {"system": [{"type": "text", "text": "Be brief."}], "messages": [USER]},
        },
        BRIEF,
        "params.messages params.system",
    ),
    "gemini-batch": (
        {
            "request": {
                "systemInstruction": {"parts": [{"text": "Be brief."}]},
                "contents": [{"parts": PARTS}],
            }
        },
        BRIEF,
        "request.contents request.systemInstruction",
    ),
    "bedrock-batch": ({"modelInput": {"inputText": "Why is it $?"}}, PLAIN, "modelInput.inputText"),
    "gateway": (
        {"ts": "2026-01-0$", "status": 200, "request": {"messages": [USER]}},
        PLAIN,
        "request.messages",
    ),
    "request-as-text": (
        {"id": "r-$", "payload": json.dumps({"messages": [USER]})},
        PLAIN,
        "payload.messages",
    ),
    "logged-request": ({"message": json.dumps({"prompt": "Why is it $?"})}, PLAIN, "message.prompt"),
    "json-as-prompt": ({"prompt": '{"prompt": "$"}'}, (("user", '{"prompt": "$"}'),), "prompt"),
    "only-field": ({"wort": "Haus $"}, (("user", "Haus $"),), "wort"),
    "only-text-no-spaces": ({"n": 1, "q": "天空为什么是蓝的$"}, (("user", "天空为什么是蓝的$"),), "q"),
    "only-text": ({"id": "r-$", "call": {"frage": "Why is it $?"}}, PLAIN, "call.frage"),
    "responses": (
        {"instructions": "Be brief.", "input": [{"role": "user", "content": PARTS}]},
        BRIEF,
        "input instructions",
    ),
    "parts-with-value": (
        {"messages": [{"role": "user", "content": [{"type": "text", "value": "Why is it $?"}]}]},
        PLAIN,
        "messages",
    ),
    "sharegpt-tools": (
        {"conversations": [*({"from": who, "value": text} for who, text in SPEAKERS.items()), USER]},
        (("user", "Look."), ("assistant", "{}"), ("tool", "7"), ("assistant", "It is 7."), *PLAIN),
        "conversations",
    ),
    "alpaca": (
        {"instruction": "Answer.", "input": "Why is it $?", "output": "So."},
        TASK,
        "input instruction",
    ),
    "alpaca-no-task": ({"instruction": "", "input": "Why is it $?"}, PLAIN, "input"),
    "alpaca-seeds": (
        {"instruction": "Answer.", "instances": [{"input": "Why is it $?", "output": "So."}]},
        TASK,
        "instances.0.input instruction",
    ),
    "dolly": (
        {"instruction": "Answer.", "context": "Why is it $?", "category": "qa"},
        TASK,
        "context instruction",
    ),
    "openorca": ({"system_prompt": "Be brief.", "question": "Why is it $?"}, BRIEF, "question system_prompt"),
    "arena-hard": ({"uid": "a$", "turns": [{"content": "Why is it $?"}]}, PLAIN, "turns"),
    "answers-form": ({"question": "Why is it $?", "output_format": '{"cause": <text>}'}, PLAIN, "question"),
    "merged-sets": ({"prompt": None, "question": "Why is it $?"}, PLAIN, "question"),
    "json-as-a-prompt": ({"prompt": '{"a": $}'}, (("user", '{"a": $}'),), "prompt"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_known_layouts(tmp_path, name):
    row, turns, fields = LAYOUTS[name]
    workload = load(tmp_path, row)
    assert_turns(workload, turns)
    assert workload.fields == tuple(fields.split())


@pytest.mark.parametrize("cell", [json.dumps, repr], ids=["json", "pandas"])
@pytest.mark.parametrize("row", [{"messages": [USER]}, {"prompt": [USER]}, {"request": {"messages": [USER]}}])
def test_chats_in_a_table(tmp_path, row, cell):
    assert_turns(load(tmp_path, {"id": "r-$"} | row, "csv", cell), PLAIN)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("field", ["log.0.sent.messages", "log.0.sent"])
def test_field_is_a_path(tmp_path, suffix, field):
    workload = load(tmp_path, {"id": "r-$", "log": [{"sent": {"messages": [USER]}}]}, suffix, field=field)
    assert_turns(workload, PLAIN)
    assert workload.fields == ("log.0.sent.messages",)


def test_a_question_is_read_beside_a_prompt_in_its_metadata(tmp_path):
    with pytest.warns(UserWarning, match="left out of the prompts: 'meta'"):
        workload = load(
            tmp_path, {"question": "Why is it $?", "meta": {"prompt": "Write one more question."}}
        )
    assert_turns(workload, PLAIN)


def test_a_cell_of_messages_as_pandas_writes_a_column_from_parquet(tmp_path):
    chat = np.array(
        [{"role": "system", "content": "Be }\n { brief."}, USER, {"role": "gpt", "content": "So."}]
    )
    workload = load(tmp_path, {"messages": str(chat)}, "csv")
    assert_turns(workload, (("system", "Be }\n { brief."), *PLAIN))


def test_a_system_message_beside_the_list_of_prompts(tmp_path):
    (tmp_path / "a.json").write_text('{"system": "Be brief.", "prompts": ["Why is it 1?", "Why is it 2?"]}')
    workload = load_workload(path=tmp_path / "a.json")
    assert_turns(workload, BRIEF)
    assert workload.fields == ("prompts", "system")


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"question": "Why is it $?", "choices": ["1", "2"], "answer": "It is the first."}, "'choices'"),
        ({"turns": ["Why is it $?", "And then?"]}, "'turns' after the first"),
        ({"body": {"messages": [USER], "tools": ["a hammer", "a saw"]}}, "'body.tools'"),
        ({"prompt": "Why is it $?", "response_format": "a list"}, "'response_format'"),
    ],
)
def test_text_that_is_left_out_is_named(tmp_path, row, named):
    with pytest.warns(UserWarning, match=rf"left out of the prompts: {named} \(2 rows\)\.$"):
        assert_turns(load(tmp_path, row), PLAIN)
