"""Seeded properties of the readers: what is written is read back, and damage never crashes them."""

import csv
import gzip
import io
import json
import warnings
from contextlib import suppress
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssd_runtime import InputError
from ssd_runtime.files import text as text_files
from ssd_tune.workloads import WorkloadSettings
from ssd_tune.workloads.reading import read_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*left out of the prompts")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
letters = st.sampled_from(list("ab ,;|\t\"'\\\n{}[]:$é\u2028\x0c天😀"))
prompts = st.lists(st.text(letters, min_size=1, max_size=12).filter(str.strip), min_size=1, max_size=5)
saving = st.tuples(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.booleans(), st.booleans())
keys = st.sampled_from(
    ["prompt", "messages", "turns", "role", "content", "from", "value", "body", "data", "x"]
)
values = st.recursive(
    st.none() | st.integers(0, 1) | st.sampled_from(["", "user", "gpt", "[", "text"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=10,
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("properties")

    def read(name, text, how=("utf-8", False, False)):
        encoding, crlf, zipped = how
        data = (
            text
            if isinstance(text, bytes)
            else (text.replace("\n", "\r\n") if crlf else text).encode(encoding)
        )
        (folder / name).write_bytes(gzip.compress(data) if zipped else data)
        return [row.request.prompt.turns[-1][1] for row in read_rows(folder / name, WorkloadSettings())]

    return read


@seeded
@given(
    prompts, saving, st.sampled_from(["lines", "array", "wrapped"]), st.sampled_from([None, 2]), st.booleans()
)
def test_json_is_read_back(read, texts, how, layout, indent, escaped):
    rows = [{"id": 1, "prompt": text} for text in texts]
    documents = {"lines": rows, "array": [rows], "wrapped": [{"about": "[{", "data": rows}]}[layout]
    content = "\n".join(json.dumps(each, indent=indent, ensure_ascii=escaped) for each in documents)
    assert read("a.json", content, how) == texts


@seeded
@given(
    prompts, saving, st.sampled_from(",;\t|"), st.permutations(["id", "Prompt", "note"]), st.integers(0, 1)
)
def test_a_table_is_read_back(read, texts, how, separator, columns, quoting):
    content = io.StringIO()
    writer = csv.DictWriter(content, columns, delimiter=separator, lineterminator="\n", quoting=quoting)
    writer.writeheader()
    writer.writerows({"id": 1, "Prompt": text, "note": text[::-1]} for text in texts)
    assert read("a.csv", content.getvalue(), how) == texts


@seeded
@given(prompts, saving)
def test_text_is_read_back(read, texts, how):
    lines = ["Say " + text.replace("\n", " ").strip() for text in texts]
    assert read("a.txt", "\n".join(lines), how) == lines


@seeded
@given(st.lists(values, min_size=2, max_size=4))
def test_any_rows_are_all_read_or_refused(read, rows):
    with suppress(InputError):
        assert len(read("a.json", json.dumps({"data": [{"prompt": "a"}, *rows]}))) == len(rows) + 1


@seeded
@given(
    st.sampled_from(["jsonl", "json", "csv", "txt"]),
    st.integers(0, 60),
    st.integers(0, 9),
    st.binary(max_size=3),
)
def test_a_damaged_file_is_read_or_refused_by_name(read, suffix, start, cut, noise):
    table = b'id;prompt\n1;"a ""b""\nc"\n2;d\n3;"e;f"\n'
    document = b'{"data": [{"prompt": "a"}, [{"role": "user", "content": "b"}]]}'
    clean = {"jsonl": b'{"prompt": "a"}\n' * 4, "json": document}.get(suffix, table)
    with warnings.catch_warnings(action="ignore"):
        try:
            assert all(map(str.strip, read(f"a.{suffix}", clean[:start] + noise + clean[start + cut :])))
        except InputError as error:
            assert f"a.{suffix}" in str(error)


@seeded
@given(prompts, saving, st.integers(4, 40), st.sampled_from(["lines", "array", "wrapped", "table"]))
def test_where_a_block_of_the_file_ends_does_not_matter(read, texts, how, block_bytes, layout):
    rows = [{"n": -1.25e30, "prompt": text, "stream": False} for text in texts]
    documents = {"lines": rows, "array": [rows]}.get(layout, [{"n": 12345, "data": rows}])
    name, content = "a.json", "\n".join(json.dumps(each, ensure_ascii=how[1]) for each in documents)
    if layout == "table":
        name, content = "a.csv", "prompt\n" + "".join('"' + t.replace('"', '""') + '"\n' for t in texts)
    with patch.object(text_files, "BLOCK_BYTES", block_bytes):
        assert read(name, content, how) == texts


USER_TEXT = "Why is the sky blue?"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": USER_TEXT}]
requests = st.sampled_from(
    [
        {"prompt": USER_TEXT},
        {"frage": USER_TEXT},
        {"messages": CHAT},
        {"dialog": CHAT},
        {"prompt": json.dumps(CHAT)},
        {"instructions": "Be brief.", "input": USER_TEXT},
        {"instruction": "Answer this.", "input": USER_TEXT},
        {"instruction": "Answer this.", "context": USER_TEXT},
        {"instruction": "Answer this.", "instances": [{"input": USER_TEXT}]},
        {"conversations": [{"from": "human", "value": USER_TEXT}, {"from": "gpt", "value": "Air."}]},
        {"contents": [{"parts": [{"text": USER_TEXT}]}]},
        {"turns": [USER_TEXT]},
        {"question": USER_TEXT},
        {"inputs": USER_TEXT},
    ]
)
extras = st.dictionaries(
    st.sampled_from(["id", "ts", "status", "model", "category", "response", "message", "query", "x", "tags"]),
    st.sampled_from([None, 200, "", "req-1", "2026-01-01T10:00:07Z", "maths", "It went very well.", ["a"]]),
    max_size=3,
)
wrappers = st.lists(
    st.tuples(st.sampled_from(["body", "request", "params", "call", "meta"]), st.booleans(), extras),
    max_size=2,
)


@settings(seeded, max_examples=400)
@given(requests, extras, wrappers, st.sampled_from(["jsonl", "json", "csv"]))
def test_a_prompt_never_lacks_the_users_text(read, request_, beside, around, suffix):
    row = beside | request_
    for key, as_text, others in around:
        row = others | {key: json.dumps(row) if as_text else row}
    content = io.StringIO()
    if suffix == "csv":
        cells = [json.dumps(value) if isinstance(value, dict | list) else value for value in row.values()]
        csv.writer(content).writerows([row, cells, cells])
    else:
        content.write(json.dumps([row, row]) if suffix == "json" else f"{json.dumps(row)}\n" * 2)
    with suppress(InputError), warnings.catch_warnings(record=True, action="always") as said:
        texts = read(f"a.{suffix}", content.getvalue())
        if not all(USER_TEXT in text for text in texts):
            assert "frage" in request_  # an unknown name gives way to a known one, with a warning
            assert any(USER_TEXT in json.dumps(row[key]) and f"'{key}" in str(said[0].message) for key in row)
