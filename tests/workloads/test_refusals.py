"""A file that cannot be read for certain is refused with its name, the line and the cause."""

import gzip

import pytest

from ssd_runtime import InputError
from ssd_tune.workloads import WorkloadSettings, load_workload, reading

GOOD = '{"prompt": "a"}\n{"prompt": "b"}\n'


def load(path, content=None, **settings):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_workload(WorkloadSettings(path=(path,), **settings))


@pytest.mark.parametrize(
    ("suffix", "content", "line", "cause"),
    [
        ("jsonl", GOOD + '{"prompt": "c"\n' + GOOD, 3, "not valid JSON"),
        ("jsonl", GOOD + "\n# note\n", 4, "not valid JSON"),
        ("jsonl", GOOD + '{"prompt": " "}', 3, "is empty"),
        ("jsonl", GOOD + '{"prompt": null}', 3, "is empty"),
        ("jsonl", GOOD + '{"prompt": 7}', 3, "neither text"),
        ("jsonl", GOOD + '{"prompt": [1, 2]}', 3, "neither text"),
        ("jsonl", GOOD + '{"id": 7}', 3, "holds no prompt"),
        ("jsonl", GOOD + '{"answer": "c"}', 3, "its keys are 'answer'"),
        ("jsonl", '{"title": "Ours"}\n' + GOOD, 1, "has text in 'title'"),
        ("jsonl", '{"category": "maths"}\n' + GOOD, 1, "holds no prompt"),
        ("jsonl", '{"ts": "2026-01-01T10:00:07Z", "n": 1}\n' * 2, 1, "holds no prompt"),
        ("jsonl", '{"id": "req-1", "a": {"q": "Why?", "r": "So."}}\n' * 2, 1, "'a.q', 'a.r'"),
        ("jsonl", '{"message": "Done", "extra": {"prompt": "a"}}\n' * 2, 1, "'message', 'extra.prompt'"),
        ("jsonl", '{"query": "v=2", "request": {"prompt": "a"}}\n' * 2, 1, "'query', 'request.prompt'"),
        ("jsonl", '{"message": "Done", "meta": {"a": {"input": "b"}}}\n' * 2, 1, "'message', 'meta.a.input'"),
        ("jsonl", '{"text": "Done", "span": {"gen_ai.prompt": "a"}}\n' * 2, 1, "'span.gen_ai.prompt'"),
        ("jsonl", '{"prompt": "faq-v2", "body": {"prompt": "a"}}\n' * 2, 1, "'prompt', 'body.prompt'"),
        ("jsonl", '{"n": 1, "client": "mobile app"}\n{"n": 2, "client": "web"}', 1, "has text in 'client'"),
        ("jsonl", '{"n": 1, "by": "al@b.org"}\n{"n": 2, "by": "jo@b.org"}', 1, "has text in 'by'"),
        ("jsonl", '{"type": "human", "content": "a"}\n{"type": "ai", "content": "b"}', 2, "one message"),
        ("csv", "sender,text\ncustomer,Why?\nagent,Because.\n", 3, "one message"),
        ("jsonl", GOOD + '{"prompt": null, "text": "An answer."}', 3, "'prompt' is empty"),
        ("jsonl", '{"prompt": "a", "text": "b"}\n{"text": "An answer."}', 2, "has no 'prompt'"),
        ("jsonl", '{"role": "user", "content": "a"}\n{"role": "gpt", "content": "b"}', 2, "one message"),
        ("csv", "chat,role,content\n1,system,Be brief\n1,user,Why?\n", 2, "one message"),
        ("csv", "prompt,text\na,b\n,An answer.\n", 3, "'prompt' is empty"),
        ("csv", "id,prompt\n1,\"[{'role': 'user', 'content': 'Wh\"\n", 2, "may be cut off"),
        ("txt", "Why?\ninput, output\nOne, two\n", 2, "workload.format=text"),
        ("jsonl", GOOD + '{"prompt": "c", "prompt": "d"}', 3, "given twice"),
        ("jsonl", GOOD + '{"prompt": "\\ud83d"}', 3, "surrogate"),
        ("jsonl", '{"prompt": "a", "question": "b"}\n' * 2, 1, "workload.field"),
        ("jsonl", '{"left": "a", "right": "b"}\n' * 2, 1, "workload.field"),
        ("jsonl", GOOD + '{"messages": [{"role": "assistant", "content": "a"}]}', 3, "no message from"),
        ("jsonl", GOOD + '{"messages": [{"role": "usr", "content": "a"}]}', 3, "'usr'"),
        ("jsonl", GOOD + '[{"role": "user", "content": [{"type": "image_url"}]}]', 3, "not text"),
        ("jsonl", GOOD + '{"prompt": "c", "x": ' + "[" * 64 + "]" * 64 + "}", 3, "limit of 64 levels"),
        ("jsonl", GOOD.encode() + b'{"prompt": "caf\xe9"}', 3, "UTF-8"),
        ("json", "[" * 100_000, 1, "limit of 64 levels"),
        ("json", '{"data": [\n"a",\n"b",\n{}\n]}', 4, "holds no prompt"),
        ("json", '[\n"a"\n"b"]', 3, "comma is missing"),
        ("json", '[\n"a",\n"b"', 3, "ends before"),
        ("json", '{"train": ["a"], "test": ["b"]}', 1, "workload.field"),
        ("csv", 'id,prompt\n1,"a\nb"\n2,c, d\n', 4, "3 cells"),
        ("csv", "prompt,id\na,1\nb,2\nTotal: 2\n", 4, "1 cell,"),
        ("csv", 'id,prompt\n1,a\n2,"b\n3,c\n', 3, "quote"),
        ("csv", "id,prompt\n1,a\n2,\n", 3, "is empty"),
        ("csv", "Title\nid,frage\n1,a\n", 2, "'frage'"),
        ("csv", "id,body,kind\n1,Hello,greeting\n2,Why?,question\n3,a,b\n4,c,d\n", 1, "'body'"),
        ("csv", "prompt,prompt\na,b\n", 1, "two columns"),
        ("txt", b"a\n\x00\x01\x02\x00\x00", 2, "binary"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_the_line_and_the_cause_are_named(tmp_path, suffix, content, line, cause):
    path = tmp_path / f"my prompts.{suffix}"
    with pytest.raises(InputError) as refusal:
        load(path, content)
    assert str(refusal.value).startswith(f"{path}, line {line}: ")
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", None, "No such file"),
        ("a.jsonl,b.jsonl", None, r"\[A,B\]"),
        (".", None, "is a folder"),
        ("a.jsonl", "", "no prompts"),
        ("a.csv", "id,prompt\n", "no prompts"),
        ("a.txt", "same\nsame\n", "only one distinct prompt"),
        ("a.json", '{"prompt": "Why?", "tags": ["science", "easy"]}', "only one distinct prompt"),
        ("a.json", '{"frage": "Why?", "stop": ["###", "END"]}', "only one distinct prompt"),
        ("a.arrow", "ARROW1", "Export it"),
        ("a.dat", "a\nb\n", "workload.format"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode(), mtime=0)[:-9], "damaged gzip"),
    ],
)
def test_files_that_cannot_be_used(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        load(tmp_path / name, content)


@pytest.mark.parametrize(("name", "content"), [("a.jsonl", GOOD), ("a.csv", "id,prompt\n1,a\n")])
def test_a_misspelt_field(tmp_path, name, content):
    with pytest.raises(InputError, match="Did you mean 'prompt'"):
        load(tmp_path / name, content, field="promt")


def test_bad_rows_are_left_out_only_on_request_and_counted(tmp_path):
    with pytest.warns(UserWarning, match="left out 2 of 4 rows. The first is on line 3"):
        workload = load(tmp_path / "a.jsonl", GOOD + '{"conversations": []}\n7', skip_bad_rows=True)
    assert sorted(prompt.text for prompt in workload.prompts) == ["a", "b"]


def test_a_bad_first_row_is_the_one_left_out(tmp_path):
    with pytest.warns(UserWarning, match="left out 1 of 3 rows. The first is on line 1"):
        workload = load(tmp_path / "a.jsonl", '{"category": "maths"}\n' + GOOD, skip_bad_rows=True)
    assert sorted(prompt.text for prompt in workload.prompts) == ["a", "b"]


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(reading.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 1024 MiB"):
        load(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("limit", "exact", "message"),
    [("MAX_BYTES", 3200, "limit of"), ("MAX_ROWS", 200, "line 200"), ("MAX_PROMPT_CHARACTERS", 1, "line 1")],
)
def test_limits_hold_after_unzipping_and_allow_their_own_value(tmp_path, monkeypatch, limit, exact, message):
    path = tmp_path / "a.jsonl.gz"
    monkeypatch.setattr(reading, limit, exact)
    assert load(path, gzip.compress(GOOD.encode() * 100)).rows == 200
    monkeypatch.setattr(reading, limit, exact - 1)
    with pytest.raises(InputError, match=message):
        load(path)
