"""The pool that compiles GPU tiles: with the real compiler for sm_90, and in a simulated tile pass."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from statistics import median
from types import SimpleNamespace

import psutil
import pytest

pytest.importorskip("triton")


from ssd_kernels.triton.backend import TritonBackend
from ssd_kernels.triton.launcher import DryLauncher
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.hardware.machine import GIB, Cpu, Memory
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.workers.messages import encode_json
from ssd_tune.plan import Demand
from ssd_tune.search.passes.plan.deployments import plan_deployments
from ssd_tune.search.passes.tiles import tuning as tile_job
from ssd_tune.search.space import SearchSpace
from ssd_tune.search.worker import jobs
from ssd_tune.search.worker.client import SubprocessRunner
from ssd_tune.settings import ModelSettings, load_group
from ssd_tune.tiles import compile_pool
from ssd_tune.tiles.compile_pool import CompileJob, CompilePool, spare_processes
from ssd_tune.tiles.space import TileGrid
from support.nvml import h100_node, install, install_host
from support.simulation.tile_pass import NUMERICS, simulate

MODEL = load_group(ModelSettings, "model", "llama3-70b").for_planning()
SHAPES = read_config(MODEL.target_source).shapes(4)
H100 = TritonBackend(NUMERICS, DryLauncher(90))


def job_for(shape, **changes):
    tile = {**H100.default_tile(shape, 8), **changes}
    return CompileJob(90, H100.fast_paths, NUMERICS, shape, 8, tuple(tile.items()))


def finish(pool, wanted):
    deadline = time.monotonic() + 300
    while not wanted <= pool.finished.keys() and time.monotonic() < deadline:
        pool.poll(1)


def test_the_check_and_the_launch_find_what_the_pool_compiled(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    good = [job_for(SHAPES.layer["qkv"], stages=3), job_for(SHAPES.attention, stages=2)]
    refused = job_for(SHAPES.layer["output"], stages=7)
    with closing(CompilePool(1)) as pool:
        pool.submit({good[0]: 2, good[1]: 1, refused: 0})
        finish(pool, {*good, refused})
        (process,) = pool._waiting
        assert psutil.Process(process.pid).environ()["CUDA_VISIBLE_DEVICES"] == ""
    assert not psutil.pid_exists(process.pid)
    assert list(pool.finished) == [refused, *reversed(good)]
    assert "stages=7" in pool.finished[refused] and not any(map(pool.finished.get, good))

    # A process of its own meets the kernels in another order than the pool did, as an engine does.
    jobs = encode_json([*good, job_for(SHAPES.layer["qkv"], stages=4)])
    command = [sys.executable, "-m", "support.cache_hits", jobs]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    *compiled, other = json.loads(subprocess.check_output(command, env=environment, timeout=300))
    assert compiled == [{"check": [True], "launch": [True]}] * 2 and other["check"] == [False]


def test_a_compiler_that_dies_costs_only_its_own_tiles(caplog):
    first, second = (job_for(SHAPES.layer["output"], stages=stages) for stages in (7, 9))
    with closing(CompilePool(1)) as pool:
        pool.submit({first: 0})
        (dead,) = pool._waiting
        os.kill(dead.pid, signal.SIGKILL)
        finish(pool, {first})
        assert "was killed" in pool.finished[first] and "left out" in caplog.text
        pool.submit({first: 0, second: 0})
        assert [list(each.values()) for each in pool._waiting.values()] == [[second]]


def test_compilers_die_with_their_parent():
    script = (
        "import os; from ssd_tune.tiles.compile_pool import CompilePool\n"
        "print(CompilePool(1)._start().pid, flush=True); os.kill(os.getpid(), 9)"
    )
    # The compiler holds the pipe of the errors, so this returns only when it has ended.
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert ended.returncode == -signal.SIGKILL and int(ended.stdout)


@pytest.mark.parametrize(
    ("cores", "quota", "gib", "count"),
    [(96, None, 999, 32), (96, 12, 999, 7), (16, None, 8, 4), (2, None, 99, 1)],
)
def test_the_pool_leaves_cores_and_memory_for_the_engine(monkeypatch, cores, quota, gib, count):
    monkeypatch.setattr(
        compile_pool, "probe_cpu", lambda: Cpu("", "", (), (*range(cores),), cores, quota=quota)
    )
    monkeypatch.setattr(compile_pool, "probe_memory", lambda: Memory(gib * GIB, gib * GIB))
    assert spare_processes(busy_cores=5) == count


def test_both_models_tiles_are_compiled_while_the_engine_loads_and_no_longer(monkeypatch):
    install(monkeypatch, h100_node())
    install_host(monkeypatch)
    space = SearchSpace(int8_draft=(True,), draft_placement=("gpu",), ranks=(4,))
    deployment, events = plan_deployments(MODEL, probe_machine(), Demand(1, 512), space, True)[0], []
    engine = SimpleNamespace(backend_name="triton", binding=None)
    pool = SimpleNamespace(submit=events.extend, close=lambda: events.append("close"))
    monkeypatch.setattr(tile_job, "CompilePool", lambda size: pool)
    monkeypatch.setattr(jobs, "Engine", lambda *_, **__: events.append("load") or engine)
    monkeypatch.setattr(SubprocessRunner, "_start", lambda _: SimpleNamespace(configured=None))
    monkeypatch.setattr(SubprocessRunner, "_ask", lambda _, __, ___, ____, **given: jobs.Jobs().load(**given))
    SubprocessRunner(1).load(deployment)
    *queued, load, close = events
    draft = read_config(deployment.spec.draft).shapes()
    assert (load, close) == ("load", "close") and {job.architecture for job in queued} == {90}
    assert {(job.shape, job.numerics.deterministic) for job in queued} == {
        (shape, each is SHAPES) for each in (SHAPES, draft) for shape in (*each.linear_calls, each.attention)
    }


def test_the_nearest_tiles_come_first_and_keep_the_held_values():
    grid = TileGrid({"a": [1, 2, 4], "b": [1, 2], "c": [5, 6]}, {"a": 3, "b": 1, "c": 5}, held={"c"})
    near = {tuple(dict(tile).values()): steps for tile, steps in grid.nearest(99).items()}
    assert list(near.values()) == [0, 1, 1, 1, 2, 2, 2, 3] and near[1, 2, 5] == 3
    assert list(grid.nearest(6).values()) == [0, 1, 1, 1, 2, 2]


def test_a_simulated_h100_tries_many_more_tiles_with_the_pool():
    def tried(processes, load_seconds):
        result, node = simulate(SHAPES, [8, 7, 6, 1], 26, processes, load_seconds)
        assert node.clock - node.started < 27
        return {gain.shape: gain.trials for gain in result.gains if gain.rows == 8}

    alone, cold, warm = tried(0, 0), tried(10, 0), tried(10, 60)
    assert median(alone.values()) <= 3 and median(cold.values()) >= 6 and median(warm.values()) >= 9
    assert len(warm) == 6 and min(warm.values()) >= 3 and warm[SHAPES.attention.key] >= 8


def test_a_study_that_got_no_tile_in_time_leaves_nothing_to_cache():
    gains = simulate(SHAPES, [8], 10, processes=1, load_seconds=0)[0].gains
    assert len(gains) < 6 and all(gain.trials for gain in gains)
