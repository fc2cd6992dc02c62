"""The files that the first release wrote open whole, and the reports are drawn from them."""

import dataclasses
import html
import json
from pathlib import Path

import pytest

from ssd_runtime.frozen import read_frozen, write_frozen
from ssd_tune.bringup import record as bringup_record
from ssd_tune.compare.rounds import choose_workload
from ssd_tune.report.bringup import bringup_page, bringup_summary
from ssd_tune.results import search_record
from ssd_tune.results.evidence import Evidence
from ssd_tune.workloads import WorkloadSettings

RELEASED = Path(__file__).parents[1] / "fixtures" / "released-1"


def stored(name):
    return json.loads((RELEASED / name).read_text())


def lost(document, opened, path=""):
    """Returns the path of each value in `document` that `opened` lacks or holds differently.

    `opened` may hold more, since a later release may add fields.
    """
    if isinstance(document, dict):
        if dataclasses.is_dataclass(opened):
            opened = {field.name: getattr(opened, field.name) for field in dataclasses.fields(opened)}
        if not isinstance(opened, dict):
            return [path]
        values = {str(key): value for key, value in opened.items()}
        found = []
        for key, value in document.items():
            found += lost(value, values[key], f"{path}.{key}") if key in values else [f"{path}.{key}"]
        return found
    if isinstance(document, list):
        if not isinstance(opened, list | tuple) or len(opened) != len(document):
            return [path]
        pairs = enumerate(zip(document, opened, strict=True))
        return [each for index, pair in pairs for each in lost(*pair, f"{path}[{index}]")]
    return [] if document == opened else [path]


def test_the_comparison_finds_a_dropped_or_changed_value():
    document = stored("report.json")
    document["renamed"] = document.pop("target")
    document["trials"][1]["strategy"]["draft_length"] += 1
    document["surface"].pop()
    record = search_record.read_record(RELEASED)
    assert lost(document, record) == [".trials[1].strategy.draft_length", ".surface", ".renamed"]


def test_tuned_json_opens_whole():
    document = stored("tuned.json")
    for envelope in ("kind", "format", "section_digests"):
        del document[envelope]
    assert lost(document, read_frozen(RELEASED / "tuned.json")) == []


def test_tuned_json_is_written_back_with_its_digest_and_no_key_that_its_release_would_refuse(tmp_path):
    write_frozen(read_frozen(RELEASED / "tuned.json"), tmp_path / "tuned.json")
    assert json.loads((tmp_path / "tuned.json").read_text()) == stored("tuned.json")


def test_tuned_json_still_means_fixed_chains_from_its_draft():
    config = read_frozen(RELEASED / "tuned.json")
    strategies = [
        entry.strategy for setup in (config.tuned, *config.baselines.values()) for entry in setup.policy
    ]
    assert {each.mode for each in strategies} == {"ar", "sd", "ssd"}
    for each in strategies:
        assert not each.varies and each.most_drafted == (each.draft_length if each.mode != "ar" else 0)


def test_the_evidence_in_tuned_json_opens_whole():
    evidence = Evidence.from_json(read_frozen(RELEASED / "tuned.json").evidence)
    assert lost(stored("tuned.json")["evidence"], evidence) == []
    assert lost(stored("tuned.json")["evidence"], evidence.to_json()) == []


@pytest.mark.parametrize(
    ("name", "module"), [("report.json", search_record), ("bringup.json", bringup_record)]
)
def test_a_record_opens_whole_and_is_written_back_whole(name, module):
    record = module.read_record(RELEASED / name)
    assert lost(stored(name), record) == []
    assert lost(stored(name), json.loads(module.record_json(record))) == []


def test_the_search_report_is_drawn_from_report_json(cli, tmp_path):
    result = cli("report", RELEASED, f"out={tmp_path}")
    assert result.status == 0
    page = html.unescape((tmp_path / "report.html").read_text())
    document = stored("report.json")
    assert all(sentence in page for sentence in document["evidence"]["verdict"].split(". "))
    assert document["command"] in page
    for contender in document["evidence"]["contenders"]:
        assert contender["label"] in page
    for figure in (
        "Speed of each contender",
        "Speed of each trial over time",
        "Importance of each parameter",
        "Predicted speed by draft length and fan-out",
        "Acceptance by position",
        "Hit rate against fan-out budget",
        "Predicted against measured speed",
        "Target and draft work over time",
    ):
        assert f'aria-label="{figure}"' in page


def test_the_bringup_report_is_drawn_from_bringup_json():
    record, document = bringup_record.read_record(RELEASED), stored("bringup.json")
    page = html.unescape(bringup_page(record))
    assert all(sentence in page for sentence in document["verdict"].split(". "))
    assert document["verdict"] in bringup_summary(record)
    for check in document["checks"]:
        assert check["title"] in page
        assert all(finding["value"] in page for finding in check["findings"])
    assert all(prediction["model"] in page for prediction in document["outlook"])
    assert 'aria-label="Memory bandwidth of each device"' in page


def test_the_planner_reads_the_figures_in_bringup_json(cli):
    result = cli("plan", "model=smollm2", "hardware=8xh100", f"bringup={RELEASED}")
    measured = stored("bringup.json")["figures"]["core_bandwidth"]
    assert result.status == 0
    assert f"A core: {measured / 1e9:.0f} GB/s, as bring-up measured." in " ".join(result.out.split())


@pytest.mark.parametrize("given", [None, WorkloadSettings()])
def test_verify_and_bench_take_the_built_in_prompts_that_the_file_was_tuned_on(given):
    workload = choose_workload(given, read_frozen(RELEASED / "tuned.json"))
    assert workload.digest == stored("tuned.json")["evidence"]["workload"]["digest"]
