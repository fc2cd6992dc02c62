"""A rank or its parent dies, stalls or fails."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from ssd_kernels.numerics import Numerics
from ssd_runtime import Engine, EngineError, InputError
from ssd_runtime.placement import Binding, Device, Placement
from ssd_runtime.policy import Policy
from ssd_runtime.ranks import start_ranks
from ssd_runtime.ranks.local import open_file_store
from ssd_runtime.spec import EngineSpec, ModelSource, Options
from support.decoding import AR, eventually, exactly
from support.processes import children, gone

TIMEOUT = 4


def engine_on(model, ranks=2):
    placement = Placement(ranks=ranks)
    return Engine.from_models(model, placement=placement, numerics=Numerics("cpu"), rank_timeout=TIMEOUT)


@pytest.mark.parametrize(
    ("blow", "ranks", "cause"),
    [(signal.SIGKILL, 4, "was killed"), (signal.SIGSTOP, 2, "was silent for 4 s")],
    ids=["killed", "stopped"],
)
def test_a_rank_lost_in_a_stream_fails_every_request_and_health(tiny_target, blow, ranks, cause):
    """Of four ranks, the one that died is named, and not the neighbours that lose contact with it."""
    with engine_on(tiny_target, ranks) as engine:
        pids, victim, ends = engine.rank_pids, ranks // 2, {}

        def deliver(index, event):
            if not ends:
                os.kill(pids[victim - 1], blow)
            ends[index] = event

        engine.submit(["a"] * 10, exactly(50), deliver)  # more than one batch, so that some are waiting
        eventually(lambda: sum(isinstance(end, EngineError) for end in list(ends.values())) == 10)
        named = f"target rank {victim} (pid {pids[victim - 1]}) {cause}"
        assert all(named in str(end) for end in ends.values())
        assert named in engine.status().failure
        with pytest.raises(EngineError, match=cause):
            engine.generate("b")
        eventually(lambda: all(map(gone, pids)))


def test_an_idle_engine_never_times_out_but_notices_a_stalled_rank(tiny_target):
    with engine_on(tiny_target) as engine:
        (pid,) = engine.rank_pids
        time.sleep(TIMEOUT + 1)
        assert len(engine.generate("a", exactly(3))[0].token_ids) == 3
        os.kill(pid, signal.SIGSTOP)
        eventually(lambda: engine.status().failure)
        assert f"(pid {pid}) was silent" in engine.status().failure
    assert gone(pid)


def group_for(model):
    spec = EngineSpec(ModelSource(str(model)), None, Placement(ranks=2), Numerics("cpu"), Policy.always(AR))
    return start_ranks(spec, Binding((Device(),) * 2), Options(rank_timeout=0.2))


def test_an_error_while_a_rank_loads_reaches_the_caller(tmp_path):
    before, group = children(), group_for(tmp_path)
    try:
        with pytest.raises(InputError, match=r"target rank 1 .* failed: .* has no config\.json"):
            group.barrier()
    finally:
        group.close()
    assert children() == before


@pytest.mark.parametrize(("killed", "cause"), [(False, "A step waited 0.2 s"), (True, "was killed")])
def test_a_device_that_never_finishes_as_under_nccl(tiny_target, killed, cause):
    group = group_for(tiny_target)
    try:
        group.await_device(iter([False, False, True, True]).__next__)
        if killed:
            os.kill(group.pids[0], signal.SIGKILL)
            with pytest.raises(EngineError, match=cause):
                group.barrier()
        with pytest.raises(EngineError, match=cause):
            group.await_device(lambda: False)
        with pytest.raises(EngineError, match=cause):
            group.await_device(lambda: True)  # as when the collective has been aborted
    finally:
        group.close()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reopen a file that has no name")
def test_the_store_outlives_its_name(tmp_path):
    descriptor, name = tempfile.mkstemp(dir=tmp_path)
    os.close(descriptor)
    one, other = open_file_store(name), open_file_store(name)
    Path(name).unlink()
    one.set("key", "value")
    assert other.get("key") == b"value"
    del one, other
    assert not list(tmp_path.iterdir())


SCRIPT = """
import sys, time
from ssd_runtime import Engine, SamplingParams
from ssd_runtime.placement import Placement

engine = Engine.from_models(sys.argv[1], placement=Placement(ranks=2))
print(*engine.rank_pids, flush=True)
while True:
    engine.generate("a", SamplingParams(max_tokens=500, ignore_eos=True))
"""


def test_a_killed_parent_leaves_no_rank_and_no_file(tiny_target, tmp_path):
    command, environment = [sys.executable, "-c", SCRIPT, tiny_target], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as parent:
        try:
            pid = int(parent.stdout.readline())
            shared = [each.path for each in psutil.Process(pid).open_files() if "/dev/shm" in each.path]
        finally:
            parent.kill()
    eventually(lambda: gone(pid))
    assert not shared and not [path for path in tmp_path.rglob("*") if path.is_file()]
