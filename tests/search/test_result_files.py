"""Where a second search's results go, beside a first one's."""

from dataclasses import replace
from pathlib import Path

import pytest

from ssd_runtime.frozen import read_frozen
from ssd_tune.report import search as report
from ssd_tune.results.search_record import read_record
from ssd_tune.search.passes.freeze.files import config_path, report_path, write_results
from support.disks import full_disk

RELEASED = Path(__file__).parents[1] / "fixtures" / "released-1"


@pytest.fixture(autouse=True)
def _a_page_that_is_quick_to_draw(monkeypatch):
    monkeypatch.setattr(report, "search_page", lambda record: record.command)


def write(out, command, *, frozen=True, confirmed=True, **changes):
    record = replace(read_record(RELEASED), command=command, config_path=None, **changes)
    record = replace(record, evidence=replace(record.evidence, confirmed=confirmed))
    config = replace(read_frozen(RELEASED / "tuned.json"), evidence=record.evidence.to_json())
    if frozen:
        record = replace(record, config_path=str(config_path(out, record)))
    page = write_results(out, record, replace(config, workload_digest=command) if frozen else None)
    assert page == report_path(out, record) and page.read_text() == command
    assert read_record(page.parent).command == command
    return page.parent


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("confirmed", [True, False])
@pytest.mark.parametrize(
    ("second", "folder"),
    [
        ({"interrupted": True, "confirmed": False}, "unconfirmed"),
        ({"interrupted": True, "confirmed": False, "frozen": False}, "unconfirmed"),
        ({"confirmed": False, "frozen": False}, "unconfirmed"),
        ({"limits_met": False}, "nearest"),
    ],
)
def test_a_worse_ending_leaves_a_finished_search_as_it_is(tmp_path, confirmed, second, folder):
    assert write(tmp_path, "first", confirmed=confirmed) == tmp_path
    before = files(tmp_path)
    assert write(tmp_path, "second", **second) == tmp_path / folder
    assert files(tmp_path) == before and len(before) == 3


def test_an_unconfirmed_result_leaves_a_confirmed_one(tmp_path):
    write(tmp_path, "first")
    assert write(tmp_path, "second", confirmed=False) == tmp_path / "unconfirmed"
    assert read_frozen(tmp_path / "tuned.json").workload_digest == "first"


@pytest.mark.parametrize("first", [{}, {"interrupted": True, "confirmed": False}])
def test_a_finished_search_takes_the_folder_and_keeps_what_it_replaces(tmp_path, first):
    write(tmp_path, "first", **first)
    before = files(tmp_path)
    assert write(tmp_path, "second") == tmp_path
    assert set(files(tmp_path / "earlier").values()) == {before["tuned.json"], before["report.json"]}


def test_a_disk_that_fills_at_the_last_file_changes_none(tmp_path, monkeypatch):
    write(tmp_path, "first")
    before = files(tmp_path)
    monkeypatch.setattr(report, "search_page", lambda record: " " * 2**25)
    with pytest.raises(OSError, match=r"report\.html"), full_disk(2**24):
        write(tmp_path, "second")
    assert files(tmp_path) == before and not files(tmp_path / "earlier")
