"""Whole engines on two ranks, whose kernels read each other's memory."""

import os
import signal
import threading

import numpy as np
import pytest

from ssd_kernels.numerics import Numerics
from ssd_kernels.triton.launcher import Launch
from ssd_runtime import Engine, EngineError
from ssd_runtime.models.reduce_methods import Method
from ssd_runtime.placement import Placement
from ssd_runtime.policy import Policy
from ssd_runtime.ranks import peer_memory
from ssd_runtime.ranks.collectives import Collectives
from ssd_runtime.ranks.host_block import HostBlock
from ssd_runtime.spec import Tiles
from ssd_tune.measure import Load, run_load
from support import faulty_rank
from support.checkpoints import make_checkpoint
from support.decoding import exactly
from support.logits import WIDEST, segment, target_runner

BF16 = Numerics("triton", "bf16", "bf16")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1)


def logits(runner):
    runner.prefill(segment([5, 6, 7], 0))
    return runner.logits(0, [-1]).copy()


@pytest.fixture(scope="module")
def by_method(model):
    """Each method's logits, and the kernels and exchanges that it used."""
    results, used, launch, exchange = {}, [], Launch.__call__, Collectives.all_to_all
    with pytest.MonkeyPatch.context() as patch, target_runner(model, BF16, ranks=2) as runner:
        patch.setattr(Launch, "__call__", lambda self: (used.append(self.kernel.__name__), launch(self)))
        patch.setattr(Collectives, "all_to_all", lambda *all: (used.append("all_to_all"), exchange(*all)))
        assert runner.fast_paths == ("peer_reduction",)
        for method in runner.tiling.reduction.methods(3):
            table = {runner.tiling.reduction.key: {3: {"method": int(method)}}}
            runner.configure(Policy.always(WIDEST), Tiles(table))
            used.clear()
            results[method] = logits(runner), (used.count("all_to_all"), used.count("reduce_rms_norm"))
    return results


def test_every_method_gives_the_same_bits(by_method):
    counts = {method: count for method, (_, count) in by_method.items()}
    assert counts == {Method.GATHER: (0, 0), Method.SLICES: (3, 0), Method.ONE_SHOT: (0, 3)}
    for result, _ in by_method.values():
        np.testing.assert_array_equal(result, by_method[Method.GATHER][0])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (faulty_rank.unshared_part, "on rank 0, its sums of 2 rows differ from the gathered ones"),
        (faulty_rank.absent_reduction, "on rank 0, a reduction still waited after 1 s"),
        (faulty_rank.refused_mapping, "peer memory: on rank 1, no access."),
    ],
    ids=["wrong", "hung", "unmapped"],
)
def test_a_fault_on_one_rank_ends_in_the_plain_path(model, by_method, monkeypatch, caplog, fault, cause):
    faulty_rank.plant(monkeypatch, fault)
    if fault is faulty_rank.absent_reduction:
        monkeypatch.setattr(peer_memory, "ONE_SHOT_SECONDS", 1)
    with target_runner(model, BF16, ranks=2) as runner:
        assert runner.fast_paths == () and cause in caplog.text
        np.testing.assert_array_equal(logits(runner), by_method[Method.GATHER][0])


@pytest.mark.parametrize(("wanted", "paths"), [(True, ("peer_reduction",)), (False, ())])
def test_a_timed_sample_names_the_paths_that_the_switch_left(model, wanted, paths):
    settings = {"placement": Placement(ranks=2), "numerics": BF16, "max_batch": 1, "prefill_chunk": 2}
    with Engine.from_models(model, **settings, fast_paths=wanted) as engine:
        assert run_load(engine, Load([[5]], max_tokens=1)).fast_paths == paths


def test_every_rank_unmaps_before_one_frees(model, monkeypatch, tmp_path):
    faulty_rank.plant(monkeypatch, faulty_rank.slow_unmapping)
    monkeypatch.setenv("UNMAPPED_FILE", str(tmp_path / "unmapped"))
    seen, free = [], HostBlock.free
    monkeypatch.setattr(HostBlock, "free", lambda self: (seen.extend(tmp_path.iterdir()), free(self)))
    with target_runner(model, BF16, ranks=2):
        assert not seen
    assert seen == [tmp_path / "unmapped"]


def test_a_rank_killed_while_another_waits_in_the_kernel_fails_the_request(model, monkeypatch):
    settings = {"placement": Placement(ranks=2), "numerics": BF16, "max_batch": 1, "prefill_chunk": 2}
    with Engine.from_models(model, **settings) as engine:
        (pid,), launch = engine.rank_pids, Launch.__call__
        killing = threading.Timer(0.3, os.kill, (pid, signal.SIGKILL))

        def launch_then_kill(self):
            if self.kernel.__name__ == "reduce_rms_norm" and killing.ident is None:
                killing.start()
            launch(self)

        os.kill(pid, signal.SIGSTOP)
        monkeypatch.setattr(Launch, "__call__", launch_then_kill)
        with pytest.raises(EngineError, match=rf"rank 1 \(pid {pid}\) was killed"):
            engine.generate("a", exactly(2))
