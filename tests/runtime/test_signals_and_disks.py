"""Workers under a signal that is meant for the whole job, and on a full disk."""

import errno
import os

import pytest

from ssd_kernels.system import STOP_SIGNALS
from ssd_runtime import Engine
from ssd_runtime.placement import Placement
from ssd_runtime.workers.process import WorkerProcess
from support.decoding import exactly, ids
from support.disks import full_disk
from support.processes import children, gone


def test_ranks_and_the_draft_outlive_stop_signals_from_their_start_on(tiny_target, tiny_draft, monkeypatch):
    start, pids = WorkerProcess.__init__, []

    def signal_all():
        for pid in pids:
            for number in STOP_SIGNALS:
                os.kill(pid, number)

    def start_and_signal(worker, *arguments, **options):
        start(worker, *arguments, **options)
        pids.append(worker.pid)
        signal_all()

    monkeypatch.setattr(WorkerProcess, "__init__", start_and_signal)
    placement = Placement(ranks=2, draft="cpu", draft_cores=1)
    with Engine.from_models(tiny_target, tiny_draft, placement=placement) as engine:
        expected = ids(engine.generate("a", exactly(30)))
        for delta in engine.stream("a", exactly(30)):
            signal_all()
            last = delta.output
        assert ids([last]) == expected and (engine.status().draft, len(pids)) == ("ready", 2)
        assert engine.status().draft_restarts == 0
    assert all(map(gone, pids))


def test_a_disk_too_full_to_compile_on_is_named_and_no_slower_kernels_are_used(tiny_target, tmp_path):
    before = children()
    with pytest.raises(OSError) as caught, full_disk(20_000):
        Engine.from_models(tiny_target, tiny_target, cache_dir=str(tmp_path))
    assert caught.value.errno == errno.EFBIG and caught.value.filename and children() == before


def test_a_workers_full_disk_reaches_its_parent_as_such_with_no_traceback(tmp_path, monkeypatch, capfd):
    (tmp_path / "filling.py").write_text(
        "from ssd_runtime.workers.process import worker_main\n"
        f"def serve(link): raise OSError({errno.ENOSPC}, 'Full', '/a/file')\n"
        "worker_main(serve)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    worker = WorkerProcess("filling", "worker")
    with pytest.raises(OSError, match="Full: '/a/file'") as caught:
        worker.receive(60)
    worker.kill()
    assert caught.value.errno == errno.ENOSPC and "Traceback" not in capfd.readouterr().err
