"""Two engines on one host: which cores each gets."""

import os
import subprocess
import sys

import psutil
import pytest

from ssd_runtime import Engine
from ssd_runtime.frozen import freeze, write_frozen
from ssd_runtime.hardware import claims
from ssd_runtime.hardware.claims import FOLDER_VARIABLE, claim_cores, release_cores
from ssd_runtime.hardware.host import probe_cpu
from ssd_runtime.hardware.machine import Cpu
from ssd_runtime.placement import Binding, Device, Placement

WANTED = Binding((Device("cpu", (0, 1), True),), Device("cpu", (2,), True))


@pytest.fixture
def _seven_cores_with_two_threads(monkeypatch):
    monkeypatch.setattr(claims, "probe_cpu", lambda: Cpu("Stand-in", "x86_64", (), tuple(range(14)), 7))


def pinned(binding):
    return [device.cores for device in (*binding.ranks, binding.draft) if device and device.pin]


@pytest.mark.usefixtures("_seven_cores_with_two_threads")
class TestOnSevenCores:
    def test_each_takes_free_cores_and_one_that_finds_too_few_takes_none(self, caplog):
        first, second, third = (claim_cores(WANTED, shared=False) for _ in range(3))
        assert (first, pinned(second), pinned(third)) == (WANTED, [(3, 4), (5,)], [])
        assert len(third.ranks[0].cores) == 2 and caplog.text.count("runs unpinned") == 1
        assert pinned(claim_cores(Binding((Device("cpu", (0,), True),)), shared=False)) == [(6,)]

    def test_a_claim_ends_when_it_is_released_or_collected(self):
        first = claim_cores(WANTED, shared=False)
        release_cores(first)
        claim_cores(WANTED, shared=False)
        assert claim_cores(WANTED, shared=False) == WANTED

    @pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True)])
    def test_only_engines_that_both_take_turns_share_cores(self, first, second):
        held = claim_cores(WANTED, shared=first)
        assert (claim_cores(WANTED, shared=second) == held) == (first and second)

    def test_another_process_holds_its_cores_until_it_is_killed(self):
        script = (
            "from ssd_runtime.hardware.claims import *\n"
            "held = claim_cores(Binding((Device('cpu', (0,), True),)), shared=False); print(); input()"
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-uc", script], **pipes) as other:
            other.stdout.readline()
            assert pinned(claim_cores(WANTED, shared=False)) == [(3, 1), (2,)]
            other.kill()
        assert claim_cores(WANTED, shared=False) == WANTED

    def test_a_gpu_claims_nothing_but_its_cpu_draft_does(self):
        wanted = Binding((Device("cuda:0", (0,)),), Device("cpu", (1,), True))
        first, second = (claim_cores(wanted, shared=False) for _ in range(2))
        assert first == wanted and second.ranks == wanted.ranks and pinned(second) not in ([], [(1,)])


def test_a_folder_that_cannot_be_made_is_named(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "file" / "locks"))
    assert pinned(claim_cores(WANTED, shared=False)) == []
    assert FOLDER_VARIABLE in caplog.text and "Not a directory" in caplog.text


@pytest.mark.skipif(probe_cpu().physical_cores < 2 or not probe_cpu().can_pin, reason="needs two cores")
def test_two_engines_from_one_file_run_on_different_cores(tiny_target, tmp_path):
    with Engine.from_models(tiny_target, placement=Placement(target_cores=1)) as first:
        write_frozen(freeze(first.spec), tmp_path / "tuned.json")
        with Engine.from_config(tmp_path / "tuned.json") as second:
            assert first.generate("a") and second.generate("a")
            held = {tuple(os.sched_getaffinity(each.id)) for each in psutil.Process().threads()}
            assert len({*pinned(first.binding), *pinned(second.binding)} & held) == 2
    with Engine.from_config(tmp_path / "tuned.json") as third:
        assert third.binding == first.binding
