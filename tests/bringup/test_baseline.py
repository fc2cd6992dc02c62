"""Comparing with a known good machine, and reading its file as people save it."""

import json

import pytest

from ssd_runtime.errors import InputError
from ssd_tune.bringup.record import read_record, record_json
from ssd_tune.results import versioned
from support import nvml
from support.bringup import HealthNvml, findings_of, inspect, problems


def new_node(count=2):
    return nvml.h100_node(count, kind=HealthNvml)


@pytest.fixture(scope="module")
def good():
    with pytest.MonkeyPatch.context() as patch:
        return inspect(patch, new_node())


def test_an_equal_machine_passes(monkeypatch, good):
    record = inspect(monkeypatch, new_node(), baseline=good)
    assert record.status == "pass"
    assert findings_of(record, "baseline")["GPU 0 ↔ 1"].value == "bandwidth 100%"


def test_it_finds_what_siblings_and_specifications_cannot(monkeypatch, good):
    node = new_node()
    node[0].speed = node[1].speed = 0.8
    node.link_speeds["GPU 0 ↔ 1"] = 0.4
    assert problems(inspect(monkeypatch, node, baseline=good)) == {
        ("baseline", "GPU 0", "warn"),
        ("baseline", "GPU 1", "warn"),
        ("baseline", "GPU 0 ↔ 1", "fail"),
    }


def test_nvlinks_that_are_down_on_every_gpu_fail(monkeypatch, good):
    node = new_node()
    for gpu in node.gpus:
        gpu.nvlinks[0] = None
    assert ("baseline", "GPU 1", "fail") in problems(inspect(monkeypatch, node, baseline=good))


def test_a_missing_gpu_fails_and_missing_memory_warns(monkeypatch, good):
    record = inspect(monkeypatch, new_node(1), baseline=good, host={"memory_gib": 448})
    found = [(each.status, each.value, each.threshold) for _, each in record.findings("fail", "warn")]
    assert found == [
        ("fail", f"1 × {nvml.H100}", f"2 × {nvml.H100}"),
        ("warn", "448 GiB of memory", "512 GiB"),
    ]


def test_a_baseline_that_itself_failed_is_pointed_out(monkeypatch):
    node = new_node()
    node[0].uncorrected = 1
    record = inspect(monkeypatch, new_node(), baseline=inspect(monkeypatch, node))
    assert problems(record) == {("baseline", "Baseline", "warn")}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: json.dumps(
            json.loads(text, parse_int=float), sort_keys=True, ensure_ascii=False
        ).encode(),
    ],
    ids=["bom", "utf-16 with crlf", "3.0 for 3 with sorted keys"],
)
def test_a_file_saved_another_way_reads_the_same(tmp_path, good, save):
    (tmp_path / "bringup.json").write_bytes(save(record_json(good)))
    assert read_record(tmp_path) == good


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "line 1, column 1: not valid JSON"),
        (lambda text: "\n".join(text.splitlines()[:40]), r"line 40, column \d+: not valid JSON"),
        (lambda text: "[1]", "no bring-up record .the top level"),
        (lambda text: "[" * 100_000, "nested too deeply"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2.*Upgrade"),
        (lambda text: text.replace('"format": 1', '"format": 1, "format": 1'), "'format' appears twice"),
        (lambda text: text.replace('"cpu_busy": 0.02', '"cpu_busy": NaN'), "not a finite number"),
        (lambda text: text.replace('"cpu_busy": 0.02', '"cpu_busy": "low"'), "facts.cpu_busy"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(tmp_path, good, damage, message):
    (tmp_path / "bringup.json").write_text(damage(record_json(good)))
    with pytest.raises(InputError, match=message):
        read_record(tmp_path)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "bringup.json").open("wb") as file:
        file.truncate(versioned.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 64 MiB"):
        read_record(tmp_path)
