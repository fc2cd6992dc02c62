"""Every layout and way of saving gives the clean file's prompts."""

import codecs
import gzip
import json

import pytest

from ssd_tune.workloads import WorkloadSettings, load_workload

pytestmark = pytest.mark.filterwarnings("ignore:.*left out of the prompts")
PROMPTS = ['Say "café", twice; please', "Two\nlines ${HOME}", "天气怎么样?"]
JSONL = "".join(json.dumps({"id": 1, "prompt": text}, ensure_ascii=False) + "\n" for text in PROMPTS)
CELLS = ['"' + text.replace('"', '""') + '"' for text in PROMPTS]


def table(header="id,prompt", row="1,{}"):
    return header + "\n" + "".join(row.format(cell) + "\n" for cell in CELLS)


def lines(make_row):
    return "\n".join(json.dumps(make_row(text)) for text in PROMPTS)


@pytest.fixture
def read(tmp_path):
    def read(name, content, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return sorted(prompt.turns for prompt in load(tmp_path / name, **settings).prompts)

    return read


def load(path, **settings):
    return load_workload(WorkloadSettings(path=(path,), **settings))


def as_turns(texts):
    return sorted((("user", text),) for text in texts)


LAYOUTS = {
    "plain.jsonl": JSONL,
    "strings.jsonl": lines(str),
    "other-case.JSONL": lines(lambda text: {" Prompt ": text}),
    "gsm8k.jsonl": lines(lambda text: {"answer": "4", "question": text}),
    "mt-bench.jsonl": lines(lambda text: {"turns": [text, "And then?"], "reference": ["x"]}),
    "one-text-key.jsonl": lines(lambda text: {"id": 3, "frage": text}),
    "null-columns.jsonl": lines(lambda text: {"messages": None, "prompt": text}),
    "prompt-and-text.jsonl": lines(lambda text: {"text": "an answer", "prompt": text}),
    "openai.jsonl": lines(lambda text: {"model": "m", "messages": [{"role": "user", "content": text}]}),
    "bare-messages.jsonl": lines(lambda text: [{"role": "user", "content": text}]),
    "parts.jsonl": lines(lambda text: [{"Role": "User", "Content": [{"type": "text", "text": text}]}]),
    "batch.jsonl": lines(lambda text: {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": text}}),
    "sharegpt.json": json.dumps(
        [{"conversations": [{"from": "human", "value": t}, {"from": "gpt", "value": "Ok"}]} for t in PROMPTS]
    ),
    "blank-lines.jsonl": "\n \n" + JSONL.replace("}\n", "}\n\n"),
    "joined.jsonl": JSONL.replace("}\n", "}\n\ufeff"),
    "indented.jsonl": "\n".join(json.dumps({"prompt": text}, indent=4) for text in PROMPTS),
    "array.jsonl": json.dumps(PROMPTS),
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"tags": ["a"], "data": [{"prompt": t} for t in PROMPTS], "n": 3}, indent=1),
    "columns.json": json.dumps({"prompt": PROMPTS, "answer": ["a", "b", "c"]}),
    "fenced.json": f"```json\n{json.dumps(PROMPTS)}\n```\n",
    "json-as.txt": JSONL,
    "plain.csv": table(),
    "one-column.csv": table("Question", "{}"),
    "semicolons.csv": table("ID;PROMPT", "1,5;{}"),
    "excel-sep.csv": "sep=;\n" + table("id;prompt", "1;{}"),
    "tabs.tsv": table("prompt\tid", "{}\t1"),
    "table-as.txt": table("prompt\tid", "{}\t1"),
    "spaces.csv": table("id, prompt", "1, {}"),
    "index-column.csv": table(",prompt,kind", "0,{},text"),
    "empty-rows-and-columns.csv": table("id,prompt,,", "1,{},,\n,,,"),
    "repeated-header.csv": table(row="1,{}\nid,prompt"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(read, name):
    assert read(name, LAYOUTS[name]) == as_turns(PROMPTS)


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16-no-bom": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("name", ["plain.jsonl", "wrapped.json", "plain.csv"])
def test_ways_of_saving(read, name, form):
    assert read(name + ".gz" * (form == "gzip"), SAVED[form](LAYOUTS[name])) == as_turns(PROMPTS)


@pytest.mark.parametrize("title", ["Exported 3 May, by Ana\n\n", "Prompt,\n", "Our prompts\n,\n"])
def test_a_title_above_the_header_is_skipped_aloud(read, title):
    with pytest.warns(UserWarning, match="read as a title"):
        assert read("a.csv", title + table()) == as_turns(PROMPTS)


def test_text_has_a_prompt_on_each_line(read):
    texts = ["Problem, my car will not start", "# not a comment", "a\u2028b", "[draft] go on"]
    assert read("a.txt", "\r\n\r\n".join(texts)) == as_turns(texts)


def test_a_single_column_keeps_unquoted_commas(read):
    assert read("a.csv", "prompt\nOne, two\nThree; four\n") == as_turns(["One, two", "Three; four"])


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a.jsonl", lines(lambda text: {"prompt": "no", "My Text": text}), "my_text"),
        ("a.jsonl", lines(lambda text: {"request": {"q": text, "r": "no"}}), "request.q"),
        ("a.json", json.dumps({"train": ["no"], "test": PROMPTS}), "test"),
        ("a.csv", table("prompt;Frage", "no;{}"), "frage"),
    ],
)
def test_field_names_the_prompt(read, name, content, field):
    assert read(name, content, field=field) == as_turns(PROMPTS)


def test_a_conversation_runs_to_the_last_message_of_the_user(read):
    roles = ["system", "human", "gpt", "human", "gpt"]
    long = [{"from": role, "value": str(number)} for number, role in enumerate(roles)]
    alpaca = {"system": "Be brief", "instruction": "Translate", "input": "Hallo", "output": "Hello"}
    assert read("a.json", json.dumps([{"conversations": long}, alpaca])) == [
        (("system", "0"), ("user", "1"), ("assistant", "2"), ("user", "3")),
        (("system", "Be brief"), ("user", "Translate\n\nHallo")),
    ]


def test_messages_in_a_cell_of_a_table(read):
    cells = [json.dumps([{"role": "user", "content": text}]).replace('"', '""') for text in PROMPTS]
    assert read("a.csv", "id,messages\n" + "".join(f'1,"{cell}"\n' for cell in cells)) == as_turns(PROMPTS)


@pytest.mark.parametrize(
    ("file", "rows", "first_prompt"),
    [
        ("gsm8k/test.jsonl", 1319, lambda row: row["question"]),
        ("humaneval/HumanEval.jsonl.gz", 164, lambda row: row["prompt"]),
        ("mt-bench/question.jsonl", 80, lambda row: row["turns"][0]),
    ],
)
def test_public_sets_as_they_are(shared, file, rows, first_prompt):
    path = shared / "prompts" / file
    with (gzip.open if file.endswith(".gz") else open)(path, "rt", encoding="utf-8") as stream:
        expected = {first_prompt(json.loads(line)) for line in stream}
    workload = load(path, max_prompts=2000)
    assert workload.rows == rows
    assert {prompt.text for prompt in workload.prompts} == expected
