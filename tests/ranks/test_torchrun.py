"""Two torchrun nodes on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from ssd_kernels.numerics import Numerics
from ssd_runtime import Engine
from ssd_runtime.frozen import freeze, write_frozen
from ssd_runtime.hardware.defaults import default_spec
from ssd_runtime.hardware.job import current_job, job_for
from ssd_runtime.placement import Placement
from ssd_runtime.policy import Policy
from ssd_runtime.spec import ModelSource
from support.checkpoints import make_checkpoint
from support.decoding import AR, exactly, ids

HERE = Path(__file__).parent


def run_nodes(folders, *program):
    """Each node's stdout. Both must succeed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"PYTHONPATH": str(HERE.parent)}
    nodes = [
        subprocess.Popen(
            [*torchrun, f"--node-rank={node}", *map(str, program)],
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for node, folder in enumerate(folders)
    ]
    try:
        outputs = [node.communicate(timeout=300)[0] for node in nodes]
    finally:
        for node in (node for node in nodes if node.poll() is None):
            for process in [*psutil.Process(node.pid).children(recursive=True), node]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    assert [node.returncode for node in nodes] == [0, 0]
    return outputs


@pytest.fixture(scope="module")
def expected(tiny_target):
    with Engine.from_models(tiny_target, placement=Placement(), numerics=Numerics("cpu")) as engine:
        return ids(engine.generate(["Why?", "Because."], [exactly(16), exactly(16, temperature=0.9, seed=3)]))


@pytest.fixture(scope="module")
def report(tiny_target, tiny_draft, tmp_path_factory):
    root = tmp_path_factory.mktemp("job")
    folders = [root / "node0", root / "node1"]
    for node, folder in enumerate(folders):
        shutil.copytree(tiny_target, folder / "target")
        shutil.copytree(tiny_draft, folder / "draft")
        make_checkpoint(folder / "unequal", seed=node)
    first, second = run_nodes(folders, HERE / "torchrun_script.py")
    assert second == ""
    return json.loads(first)


@pytest.mark.parametrize("mode", ["ar", "sd", "ssd"])
def test_two_nodes_and_a_draft_worker_decode_as_one_rank_does(report, expected, mode):
    tokens, accepted = report[mode]
    assert tokens == expected and (accepted > 0) == (mode != "ar")


def test_the_nodes_are_the_ranks_and_listen_only_where_they_were_told(report):
    assert (report["workers"], report["listening"]) == ([], ["127.0.0.1"])


def test_a_node_with_another_copy_of_the_model_is_refused(report):
    assert "rank 1 (at 127.0.0.1) failed: Its copy of the model unequal is not rank 0's" in report["unequal"]


def test_a_terminated_node_serves_until_rank_0_has_drained(report, expected):
    assert report["draining"] == expected


def test_a_stalled_node_fails_the_request(report):
    assert "rank 1 (at 127.0.0.1) was silent for 4 s" in report["stopped"]


def test_the_command_line_answers_once(tiny_target, expected, tmp_path):
    settings = {"placement": Placement(ranks=2), "numerics": Numerics("cpu")}
    spec = default_spec(ModelSource(tiny_target), None, Policy.always(AR), **settings)
    write_frozen(freeze(spec), tmp_path / "tuned.json")
    words = [
        "config=tuned.json",
        "prompt=Why?",
        "chat=false",
        "max_tokens=16",
        "ignore_eos=true",
        "json=true",
    ]
    (tmp_path / "empty").mkdir()  # only rank 0 reads the frozen file
    first, second = run_nodes(
        [tmp_path, tmp_path / "empty"], "-m", "ssd_tune", "generate", *words, "allow=hardware"
    )
    assert (json.loads(first)["token_ids"], second) == (list(expected[0]), "")


def test_a_job_is_used_only_by_a_target_of_its_size(monkeypatch):
    monkeypatch.delenv("TORCHELASTIC_RUN_ID", raising=False)
    numbers = {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4, "GROUP_RANK": 1}
    for name, value in (numbers | {"MASTER_ADDR": "127.0.0.1"}).items():
        monkeypatch.setenv(name, str(value))
    assert current_job() is None  # Slurm and Kubernetes set some of these too
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    assert (job_for(8).node, job_for(8).nodes, job_for(4), job_for(1)) == (1, 2, None, None)
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    assert job_for(8) is None
