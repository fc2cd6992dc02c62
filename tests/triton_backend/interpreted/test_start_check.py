"""The check of a GPU's fast paths, on launchers that interpret and have faults planted in them."""

import threading

import pytest

from ssd_kernels.errors import BackendUnavailable
from ssd_kernels.tiles import AttentionShape
from ssd_kernels.triton import start_check
from ssd_kernels.triton.launcher import InterpreterLauncher


@pytest.fixture(autouse=True)
def small(monkeypatch):
    sizes = {"_HEADS": AttentionShape(2, 1, 16), "_KEYS": 16, "_ROWS": 1, "_LAYERS": 2, "_REPLAYS": 1}
    for name, value in sizes.items():
        monkeypatch.setattr(start_check, name, value)


class Faulty(InterpreterLauncher):
    """Each path's name says what is wrong with it."""

    released = threading.Event()

    def __init__(self, paths):
        super().__init__()
        self.faults = paths

    def capture(self, step):
        if "refused" in self.faults:
            raise RuntimeError("device kernel image is invalid")
        if "hangs" in self.faults:
            self.released.wait()
            raise RuntimeError("released")
        work = self.record(step)
        if (
            "early" in self.faults and "newer_assembler" not in self.faults
        ):  # a kernel runs before its input is written
            work[1], work[2] = work[2], work[1]
        return lambda: [self.execute(each) for each in work]


def test_paths_that_fail_are_named_and_the_others_are_kept(caplog):
    assert start_check.working_paths(Faulty, ["early", "sound", "refused"]) == ("sound",)
    early, refused = caplog.messages
    assert "early" in early and "results differ" in early and "Using the plain path" in early
    assert "refused" in refused and "kernel image is invalid" in refused


def test_a_path_that_hangs_is_given_up_at_the_deadline(caplog, monkeypatch):
    def plain_path_has_run(*_):  # however slowly
        monkeypatch.setattr(start_check, "DEADLINE", 0.2)
        return True

    monkeypatch.setattr(start_check, "_is_near", plain_path_has_run)
    assert start_check.working_paths(Faulty, ["hangs"]) == ()
    assert "no result after 0.2 s" in caplog.text
    Faulty.released.set()


def test_a_gpu_that_cannot_run_the_plain_path_is_an_error():
    with pytest.raises(BackendUnavailable, match=r"cannot build or run.*kernel image is invalid.*C compiler"):
        start_check.working_paths(lambda _: Faulty(["refused"]), ["sound"])


def test_a_plain_path_with_wrong_values_is_an_error_unless_the_newer_assembler_mends_it():
    def miscompiled(paths):
        return Faulty(["early", *paths])

    assert start_check.working_paths(miscompiled, ["newer_assembler", "sound"]) == (
        "newer_assembler",
        "sound",
    )
    with pytest.raises(BackendUnavailable, match="not the reference's"):
        start_check.working_paths(miscompiled, ["sound"])
