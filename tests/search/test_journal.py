"""study.log after damage, a full disk and an interrupt."""

import errno
from contextlib import contextmanager

import pytest

from ssd_runtime.errors import InputError
from ssd_tune.search.runner import RunFailed
from ssd_tune.search.study.journal import damage_errors
from ssd_tune.search.study.storage import JOURNAL, open_storage
from support.disks import full_disk
from support.simulation.small import CANDIDATE, SHARED, run_trial, small_search


@contextmanager
def resumed(folder):
    with open_storage(None, folder) as storage:
        with damage_errors(folder / JOURNAL):
            search = small_search(storage=storage)
        yield search


def results(folder):
    with resumed(folder) as (_, resources):
        return resources.studies.history.results


@pytest.fixture
def journal(tmp_path):
    with resumed(tmp_path) as search:
        run_trial(*search)
        run_trial(*search)
    return tmp_path / JOURNAL


@pytest.mark.parametrize(
    "change",
    [
        lambda whole: whole + b"\n",
        lambda whole: whole[:-20],
        lambda whole: whole[:-20] + b"\n",
        lambda whole: whole + bytes(4096),
        lambda whole: whole.rstrip(),
        lambda whole: b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n\r\n"),
    ],
)
def test_a_torn_or_resaved_journal_keeps_its_trials_and_takes_more(journal, change):
    before = results(journal.parent)
    journal.write_bytes(change(journal.read_bytes()))
    with resumed(journal.parent) as search:
        run_trial(*search)
    *kept, _ = results(journal.parent)
    assert tuple(kept) == before and len(before) == 2


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"site"', b'"sote"', "a trial's site"),
        (b'"rounds"', b'"rounbs"', "a trial's rounbs"),
        (b'"op_code"', b'"op_cobe"', "op_code"),
        (b'"param_value_internal":', b'"param_value_internal":Infinity,"was":', "OverflowError"),
        (b'"setup"', bytes(7), r"line \d+ is no JSON object"),
    ],
)
def test_other_damage_is_named_and_no_line_is_lost(journal, old, new, cause):
    journal.write_bytes(damaged := journal.read_bytes().replace(old, new, 1))
    with pytest.raises(InputError, match=rf"study\.log is damaged.*{cause}"):
        results(journal.parent)
    assert journal.read_bytes().startswith(damaged)


@pytest.mark.parametrize("share", [0, 0.3, 0.6, 0.9, 0.98])
def test_a_disk_that_fills_anywhere_in_a_trial_is_named_and_loses_no_earlier_one(journal, share):
    before = results(journal.parent)
    with resumed(journal.parent) as search:
        start = journal.stat().st_size
        run_trial(*search)
        end = journal.stat().st_size
        with pytest.raises(OSError, match=r"study\.log") as caught, full_disk(end + share * (end - start)):
            run_trial(*search)
    assert caught.value.errno == errno.EFBIG and journal.read_bytes().endswith(b"}\n")
    assert results(journal.parent)[:2] == before


@pytest.mark.parametrize(("number", "stands"), [(15, False), (2, False), (11, True)])
def test_a_stop_signal_that_the_first_release_stored_rules_out_no_placement(tmp_path, number, stands):
    error = RunFailed("crashed", f"The trial worker (pid 7) died of signal {number}.", while_loading=True)
    with resumed(tmp_path) as (_, resources):
        resources.record_failure(CANDIDATE, error)
    with resumed(tmp_path) as (_, resources):
        assert resources.studies.history.cannot_load(SHARED) == stands
