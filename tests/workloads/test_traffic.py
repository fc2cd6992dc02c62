"""Each request keeps its own decoding, shared prefix and time, and a trace of lengths is filled with text."""

import json
import logging
from itertools import combinations, pairwise, takewhile
from statistics import fmean, stdev

import pytest

from ssd_runtime import InputError
from ssd_runtime.spec import ModelSource
from ssd_tune.measure.traffic import Arrivals
from ssd_tune.search.command_line import command_for
from ssd_tune.workloads import WorkloadSettings, load_workload
from ssd_tune.workloads.fitting import tokenize_workload

SYSTEM = {"role": "system", "content": "You are the assistant of a shop. Answer briefly and politely. " * 3}
ROWS = [
    {"messages": [SYSTEM, {"role": "user", "content": f"{word} is what I want to know."}], "user": "u", **own}
    for word, own in [
        ("Why", {"max_tokens": 5, "temperature": 0.7, "top_p": 0.9}),
        ("How", {"max_completion_tokens": 9}),
        ("Where", {"generationConfig": {"maxOutputTokens": 300, "topK": 4}}),
        ("That", {"max_tokens": None}),
        ("Why", {"max_tokens": 7}),
    ]
]
TRACES = {
    "azure.csv": "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 10:00:02.5000000,600,3\n"
    "2024-01-01 10:00:00.0000000,30,20\n",
    "capitals.csv": "TIMESTAMP,CONTEXTTOKENS,GENERATEDTOKENS\n2.5,600,3\n0,30,20\n",
    "mooncake.jsonl": '{"timestamp": 3000, "input_length": 600, "output_length": 3, "hash_ids": [1, 2]}\n'
    '{"timestamp": 500, "input_length": 30, "output_length": 20, "hash_ids": [3]}\n',
    "burstgpt.csv": "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "7.5,GPT-4,600,3,603,API log\n5,GPT-4,30,20,50,API log\n",
}


def write(path, rows):
    path.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
    return path


def matching(*prompts):
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False))))


def decodings(workload):
    return sorted(tuple(workload.decoding(each).values()) for each in workload.requests)


def fitted(target, path, **settings):
    return tokenize_workload(load_workload(path=path, **settings), ModelSource(target))


def test_an_explicit_setting_wins_then_the_row_then_the_default(tmp_path):
    path = write(tmp_path / "a.jsonl", ROWS)
    own = [(5, 0.7, 0.9), (7, 0), (9, 0), (128, 0), (300, 0, 4)]
    assert (
        decodings(load_workload(path=path)) == own == decodings(load_workload(WorkloadSettings(path=(path,))))
    )
    given = load_workload(path=path, max_tokens=128, temperature=0)  # equal to the defaults
    assert decodings(given) == [(128, 0)] * 3 + [(128, 0, 0.9), (128, 0, 4)]
    assert given.digest == load_workload(path=path).digest and "temperature" in given.ignored
    assert "max_tokens" not in command_for({"workload": WorkloadSettings()})


@pytest.mark.parametrize("own", [{"temperature": -1}, {"max_tokens": "many"}, {"max_tokens": 2.5}])
def test_a_row_with_a_bad_setting_is_named(tmp_path, own):
    with pytest.raises(InputError, match=rf"line 6: .*{next(iter(own))}"):
        load_workload(path=write(tmp_path / "a.jsonl", [*ROWS, ROWS[3] | own]))


def test_the_summary_says_what_was_understood(tmp_path, tiny_target, caplog):
    with caplog.at_level(logging.INFO):
        traffic = fitted(tiny_target, write(tmp_path / "a.jsonl", ROWS)).traffic
    assert "5 rows" in caplog.text and "Answers of up to 5 to 300 tokens, median 9." in caplog.text
    assert f"Shared prefixes are {traffic.shared:.0%}" in caplog.text and "Ignored: 'user'." in caplog.text


def test_every_lap_finds_as_much_cached_as_the_log_would(tmp_path, tiny_target):
    traffic = fitted(tiny_target, write(tmp_path / "a.jsonl", ROWS)).traffic
    load, system = traffic.load(Arrivals(2), 60), matching(*traffic.texts)
    assert [len(each) for each in load.cached] == [system] and system > 30
    held = [
        max(matching(prompt[:-1], each) for each in (*load.cached, *load.prompts[:number]))
        for number, prompt in enumerate(load.prompts)
    ]
    for first in range(0, 60, 5):  # the one prompt that the log repeats is held whole, once in each lap
        unread = sorted(len(load.prompts[n]) - held[n] for n in range(first, first + 5))
        assert unread[0] == 1 and unread[1] > 10
    assert sorted(load.length(n) for n in range(5)) == [5, 7, 9, 128, 300]
    assert sorted(load.params(n).top_p for n in range(5)) == [0.9, 1, 1, 1, 1]


def test_a_run_that_starts_in_mid_log_finds_earlier_prompts_cached(tmp_path, tiny_target):
    traffic = fitted(tiny_target, write(tmp_path / "a.jsonl", ROWS)).traffic
    repeat = max(range(5), key=lambda number: traffic.request(number).shared)
    load = traffic.load(Arrivals(1), 1, repeat)
    assert load.cached == [load.prompts[0][:-1]]


def test_a_rate_gives_exponential_gaps(tmp_path, tiny_target):
    times = fitted(tiny_target, write(tmp_path / "a.jsonl", ROWS)).traffic.times(Arrivals(rate=4), 2000)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert (fmean(gaps), stdev(gaps)) == (pytest.approx(0.25, rel=0.01), pytest.approx(0.25, rel=0.1))


@pytest.mark.parametrize("name", TRACES)
def test_a_trace_keeps_its_lengths_and_times_and_is_filled(tmp_path, tiny_target, name):
    workload = load_workload(path=write(tmp_path / name, TRACES[name]))
    assert workload.timed[1].time - workload.timed[0].time == 2.5 and workload.timed[0].prompt_tokens == 30
    prompts = tokenize_workload(workload, ModelSource(tiny_target))
    load = prompts.traffic.load(Arrivals(1), 6)
    assert [(len(each), load.length(n)) for n, each in enumerate(load.prompts)] == [(600, 3), (30, 20)] * 3
    assert load.ignore_eos and {len(each) for each in prompts.numbered} == {30, 600}
    assert max(matching(*pair) for pair in combinations(load.prompts, 2)) < 8
    assert any(load.prompts[0][-40:] == list(text[-40:]) for text in prompts.traffic.texts)


def test_a_log_keeps_its_own_times_and_one_without_them_is_refused(tmp_path, tiny_target):
    stamps = "2025-01-01T00:00:03Z", "2025-01-01T01:00:01+01:00", 1735689602500
    rows = [{"ts": stamp, "request": row} for stamp, row in zip(stamps, ROWS, strict=False)]
    traffic = fitted(tiny_target, write(tmp_path / "a.jsonl", rows), rate="trace").traffic_at(Arrivals())
    load = traffic.load(Arrivals(), 4)
    assert (load.times, load.lengths[:3]) == ([0, 1.5, 2, 3], [9, 300, 5])
    with pytest.raises(InputError, match=r"line 4: workload.rate=trace needs each row's time"):
        load_workload(path=write(tmp_path / "a.jsonl", [*rows, ROWS[3] | {"ts": "1/2/25"}]), rate="trace")


def test_equal_hash_ids_give_equal_blocks(tmp_path, tiny_target):
    rows = [{"input_length": 700, "output_length": 2, "hash_ids": ids} for ids in ([1, 2], [1, 3], [4, 5])]
    traffic = fitted(tiny_target, write(tmp_path / "a.jsonl", rows)).traffic
    matches = [matching(traffic.prompt(0), traffic.prompt(n)) // 8 * 8 for n in (1, 2)]
    assert matches == [512, 0] == [traffic.request(n).shared for n in (1, 2)]


def test_a_traces_failed_requests_are_left_out_and_a_bad_length_is_named(tmp_path):
    with pytest.warns(UserWarning, match="left out 1 of 3 rows, whose prompt or answer has no tokens"):
        assert load_workload(path=write(tmp_path / "a.csv", TRACES["burstgpt.csv"] + "9,x,5,0,5,y")).rows == 2
    with pytest.raises(InputError, match=r"line 4: 'Request tokens' must be a whole number, not '1.5'"):
        load_workload(path=write(tmp_path / "a.csv", TRACES["burstgpt.csv"] + "9,x,1.5,2,5,y"))


def test_parquet_gives_the_same_workload(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{"max_tokens": None, **ROWS[3]}, ROWS[4]]
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    ours, theirs = (
        load_workload(path=each) for each in (tmp_path / "a.parquet", write(tmp_path / "a", rows))
    )
    assert (ours.digest, decodings(ours)) == (theirs.digest, [(7, 0), (128, 0)])
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        load_workload(path=write(tmp_path / "b.parquet", "PAR1"))


def test_parquet_gives_no_tool_the_keys_of_another(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    schemas = [{"type": "object", "properties": {key: {"type": "string"}}} for key in ("city", "title")]
    tools = [[{"type": "function", "function": {"name": "find", "parameters": each}}] for each in schemas]
    rows = [{"messages": [{"role": "user", "content": f"Find {n}"}], "tools": tools[n]} for n in range(2)]
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    ours, theirs = (
        load_workload(path=each) for each in (tmp_path / "a.parquet", write(tmp_path / "a", rows))
    )
    assert ours.digest == theirs.digest
