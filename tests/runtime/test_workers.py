"""The draft worker's deaths, and what an engine leaves behind."""

import errno
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch

from ssd_kernels.numerics import Numerics
from ssd_kernels.reference.layers import ReferenceLayers
from ssd_kernels.registry import open_backend
from ssd_runtime import Engine, EngineError, InputError
from ssd_runtime.errors import OutOfMemory
from ssd_runtime.placement import Device
from ssd_runtime.spec import Options
from ssd_runtime.speculation.draft_model.client import RemoteDraft
from ssd_runtime.steps.loading import memory_errors, open_device
from ssd_runtime.steps.target import TargetRunner
from support.decoding import AR, SSD, SSD_TREE, eventually, exactly, ids, under
from support.processes import children, gone

PROMPT, PARAMS = "A long answer", exactly(200, temperature=1, seed=9)


@pytest.mark.parametrize(
    ("blow", "strategy"),
    [(signal.SIGKILL, SSD), (signal.SIGSTOP, SSD), (signal.SIGKILL, replace(SSD_TREE, proposer="both"))],
)
def test_a_lost_draft_changes_no_token_and_is_replaced(tiny_target, blow, strategy, caplog):
    with Engine.from_models(tiny_target, tiny_target, draft_timeout=3, prefill_chunk=16) as engine:
        expected = ids(under(engine, AR).generate([PROMPT], PARAMS))
        pid, deltas, states, done = under(engine, strategy).draft_pid, [], set(), threading.Event()

        def receive(_, delta):
            deltas.append(delta)
            states.add(engine.status().draft)
            if len(deltas) == 5:
                os.kill(pid, blow)
            if delta.output:
                done.set()

        engine.submit([PROMPT], PARAMS, receive)
        assert done.wait(120)
        assert ids([deltas[-1].output]) == expected
        assert states == {"ready", "restarting"}
        assert f"The draft worker (pid {pid})" in caplog.text
        assert gone(pid)

        eventually(lambda: engine.status().draft == "ready")
        # The target's pages are still cached; the new worker must not take them for its own.
        (again,) = engine.generate([deltas[-1].output.prompt_token_ids + expected[0][:100]], exactly(60))
        assert again.stats.cached_tokens > 100
        assert again.stats.accepted > 30
        assert not any(each.rejected and not each.copied for each in again.stats.history)
        if strategy.proposer == "both":  # lookup went on without the draft
            assert any(each.copied for each in deltas[-1].output.stats.history[6:])
        assert engine.status().draft_restarts == 1


def test_a_worker_that_dies_while_loading_is_a_clear_error(tiny_target, tiny_draft, monkeypatch):
    before, await_ready = children(), RemoteDraft.await_ready

    def killed_first(self):
        os.kill(self.pid, signal.SIGKILL)
        await_ready(self)

    monkeypatch.setattr(RemoteDraft, "await_ready", killed_first)
    with pytest.raises(EngineError, match=r'draft worker \(pid \d+\) was killed.*mode="ar"'):
        Engine.from_models(tiny_target, tiny_draft)
    assert children() == before


def test_a_wrong_model_name_starts_nothing(tiny_target, tmp_path):
    before = children()
    with pytest.raises(InputError, match="no-such-model"):
        Engine.from_models(tiny_target, tmp_path / "no-such-model")
    assert children() == before


def test_a_failed_step_fails_every_request_and_stops_the_worker(tiny_target, tiny_draft, monkeypatch):
    with Engine.from_models(tiny_target, tiny_draft) as engine:
        pid = engine.draft_pid
        monkeypatch.setattr(TargetRunner, "verify", lambda *_: 1 / 0)
        for _ in range(2):
            with pytest.raises(EngineError, match="must be loaded again: division by zero"):
                engine.generate([PROMPT] * 20, PARAMS)
        assert "division by zero" in engine.status().failure
        eventually(lambda: gone(pid))


def test_an_engine_outlives_its_starting_thread_and_leaves_the_callers_settings(tiny_target, tiny_draft):
    def settings():
        return (
            psutil.Process().cpu_affinity(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            dict(os.environ),
        )

    before = settings()
    with ThreadPoolExecutor(1) as pool:
        engine = pool.submit(Engine.from_models, tiny_target, tiny_draft).result()
    pid = engine.draft_pid
    assert engine.generate([PROMPT], PARAMS)[0].stats.cache_hits > 0
    assert settings() == before
    if engine.binding.draft.pin:
        assert psutil.Process(pid).cpu_affinity()[0] in engine.binding.draft.cores
        assert not set(engine.binding.draft.cores) & set(engine.binding.ranks[0].cores)
    del engine  # never closed
    eventually(lambda: gone(pid))


SCRIPT = """
import os, sys, time
from ssd_runtime import Engine, EngineError

engine = Engine.from_models(*sys.argv[1:])
engine.generate(["hello"])
loaded = {"optuna", "hydra", "fastapi", "starlette", "pydantic"} & set(sys.modules)
if (child := os.fork()) == 0:
    try:
        engine.generate(["hello"])
    except EngineError as error:
        print(os.getpid(), error, flush=True)
    time.sleep(100)  # holds the worker's socket open
    os._exit(0)
print(engine.draft_pid, sorted(loaded), file=sys.stderr, flush=True)
time.sleep(100)
"""


def test_a_killed_script_with_no_main_guard_leaves_no_worker(tiny_target, tiny_draft, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-W", "ignore", tmp_path / "script.py", tiny_target, tiny_draft]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as script:
        try:
            child, refusal = script.stdout.readline().split(" ", 1)
            worker, loaded = next(line for line in script.stderr if line[0].isdigit()).split(" ", 1)
        finally:
            script.kill()
        try:
            assert "before the process forked" in refusal
            assert loaded == "[]\n"
            eventually(lambda: gone(int(worker)), 30)
        finally:
            os.kill(int(child), signal.SIGKILL)


def fail_with(error):
    raise error


def too_large_a_buffer():
    open_backend(Numerics("reference")).zeros([1 << 55], torch.float32)


@pytest.mark.parametrize(
    "allocate",
    [
        pytest.param(too_large_a_buffer, id="torch on the CPU"),
        pytest.param(lambda: fail_with(torch.OutOfMemoryError("CUDA")), id="torch on a GPU"),
        pytest.param(lambda: fail_with(torch.AcceleratorError("CUDA error: out of memory")), id="a graph"),
        pytest.param(lambda: fail_with(RuntimeError("Triton Error [CUDA]: out of memory")), id="Triton"),
        pytest.param(lambda: fail_with(RuntimeError("NCCL\nCuda failure 2 'out of memory'")), id="NCCL"),
        pytest.param(lambda: fail_with(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")), id="cuBLAS"),
        pytest.param(lambda: bytearray(1 << 57), id="Python"),
        pytest.param(lambda: fail_with(OSError(errno.ENOMEM, "in any language")), id="the system"),
    ],
)
def test_each_allocators_failure_is_out_of_memory(allocate):
    with pytest.raises(OutOfMemory, match="The draft ran out of memory"), memory_errors("draft"):
        allocate()


def test_a_gpu_whose_kernels_cannot_run_is_an_error():
    with pytest.raises(EngineError, match='cannot use "cuda:99"'), memory_errors("engine"):
        open_device(Numerics("triton"), Device("cuda:99"), Options())


def test_a_temporary_copy_that_does_not_fit_while_loading_is_out_of_memory(tiny_target, monkeypatch):
    monkeypatch.setattr(ReferenceLayers, "pack", lambda *_: torch.empty(1 << 55))
    with pytest.raises(OutOfMemory):
        Engine.from_models(tiny_target, numerics=Numerics("reference"))


@pytest.mark.parametrize("kind", [EngineError, RuntimeError, FileNotFoundError])
def test_another_failure_is_not_out_of_memory_whatever_it_says(kind):
    with pytest.raises(kind, match=r"^cannot allocate memory$"), memory_errors("draft"):
        raise kind("cannot allocate memory")
