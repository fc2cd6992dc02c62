"""Which processes a search leaves on each GPU, and which it reports as another's."""

from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from ssd_runtime.hardware.defaults import default_numerics
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.policy import Strategy
from ssd_runtime.spec import Tiles
from ssd_tune.measure import Load
from ssd_tune.plan import Demand
from ssd_tune.search.candidates import Candidate
from ssd_tune.search.passes.plan.deployments import plan_deployments
from ssd_tune.search.runner import TileJob, TunedTiles
from ssd_tune.search.space import SearchSpace
from ssd_tune.search.worker.client import SubprocessRunner
from ssd_tune.settings import ModelSettings
from support.gpu_contexts import HOST_OFFSET, NAMINGS, contexts, list_contexts, record_in_workers
from support.nvml import h100_node, install, install_host

LOAD, ANSWERS = Load([[256, *b"Why?"]], 4, ignore_eos=True), [[1, 2, 3]]
TILES = TileJob(0.3, [1], [1], {"target": "a", "draft": "b"}, inherited=None)


@pytest.fixture
def node(monkeypatch, tmp_path, tiny_target, tiny_draft):
    """Gives NVML and two deployments: one on GPUs 0 and 1, and one on GPU 0 alone."""

    def start(exclusive):
        fake = install(monkeypatch, h100_node(2))
        install_host(monkeypatch, cores=2, can_pin=False)
        record_in_workers(monkeypatch, tmp_path, exclusive)
        for gpu in fake.gpus:
            gpu.exclusive = exclusive
        model, space = (
            ModelSettings(target=tiny_target, draft=(tiny_draft,)),
            SearchSpace(int8_draft=(False,)),
        )
        found = {
            each.name: replace(each, spec=replace(each.spec, numerics=default_numerics("cpu", "bf16")))
            for each in plan_deployments(model, probe_machine(), Demand(1, 64), space, deterministic=True)
        }
        return fake, found["1 GPU + 1 GPU"], found["1 GPU, shared"]

    return start


def test_the_search_reports_a_stranger_on_a_gpu_and_never_itself(node, tmp_path):
    (fake, apart, shared), before = node(exclusive=False), psutil.Process().children()
    with closing(SubprocessRunner(120)) as runner:
        runner.load(shared)
        runner.load(apart)
        runner.tune_tiles(apart, TILES)
        assert len(runner.trace(apart, LOAD, ANSWERS)[0].ranks) == 3
        assert len(list(tmp_path.glob("1-*"))) == 3  # the draft's worker, its tiles and its trace
        assert [len(contexts(tmp_path, gpu)) for gpu in (0, 1)] == [2, 1]

        def disturbance(deployment):
            return runner.run(Candidate(deployment, Strategy("ar"), 1, "default"), LOAD).disturbance

        for naming in NAMINGS.values():
            list_contexts(fake, tmp_path, naming)
            assert disturbance(apart) is disturbance(shared) is None
            for index, gpu in enumerate(fake.gpus):
                gpu.processes = {HOST_OFFSET - 1: 1}
                named = f"GPU {index} (pids {HOST_OFFSET - 1}" + ("," if naming(0, 0) else ")")
                assert named in disturbance(apart)
                assert bool(disturbance(shared)) == (index == 0)
                gpu.processes = {}
    assert psutil.Process().children() == before


def test_a_gpu_that_admits_one_process_is_never_opened_by_two(node, tmp_path):
    _, apart, shared = node(exclusive=True)
    with closing(SubprocessRunner(120)) as runner:
        assert not runner.fit_together([apart, shared])
        runner.load(apart)
        runner.tune_tiles(apart, TILES)
        assert len(runner.trace(apart, LOAD, ANSWERS)[0].ranks) == 3
        assert runner.is_loaded(apart) and len(list(tmp_path.glob("?-*"))) == 2


def test_the_tiles_of_two_jobs_are_joined():
    target, draft = ({"shape": {1: {"block": each}}} for each in (1, 2))
    ours, theirs = (
        TunedTiles({"tuned": Tiles(target)}, (1,), 1.1),
        TunedTiles({"tuned": Tiles({}, draft)}, (2,)),
    )
    assert ours.with_draft(theirs) == TunedTiles({"tuned": Tiles(target, draft)}, (1, 2), 1.1)
