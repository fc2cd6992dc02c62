"""The self-test's own code, run on the cpu back end at small shapes."""

import json
import os
import subprocess
import sys

import pytest
import torch

from ssd_kernels.reference import ReferenceBackend
from ssd_runtime.workers.child import start_child
from ssd_runtime.workers.process import kill_with_descendants
from ssd_tune.selftest import run_selftest
from ssd_tune.selftest.scope import Scope, scope_for
from ssd_tune.selftest.stages import STAGES, bits, kernels, replay


def test_every_stage_runs_without_the_tuners_libraries(tmp_path):
    hidden = ("hydra", "omegaconf", "optuna", "pydantic")
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({hidden}))\n")
    run = subprocess.run(
        [sys.executable, "-m", "ssd_tune.selftest", "device=cpu", "json=true"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    results = json.loads(run.stdout)["results"]
    statuses = {stage: {each["status"] for each in results if each["stage"] == stage} for stage in STAGES}
    assert statuses == dict.fromkeys(STAGES, {"pass"}) | {"speed": {"info"}, "search": {"skip"}}  # noqa: RUF024
    assert sum(each["name"].startswith("target:") and "H100 only" in each["detail"] for each in results) == 2


def test_a_gpus_stages_import_without_platformdirs():
    modules = ", ".join(f"ssd_tune.selftest.stages.{stage}" for stage in STAGES)
    script = f"import sys; sys.modules['platformdirs'] = None; import ssd_kernels.triton.cuda, {modules}"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_a_child_imports_from_where_its_parent_does(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("print('found')")
    monkeypatch.syspath_prepend(tmp_path)
    assert start_child("only_here", stdout=subprocess.PIPE).communicate()[0] == b"found\n"


def test_the_search_stage_freezes_a_config(cli):
    run = cli("selftest", "device=cpu", "stages=search", "json=true")
    assert run.status == 0, run.err
    assert [(each["stage"], each["status"]) for each in run.json["results"]] == [("search", "pass")]


def test_a_stage_that_overruns_fails_and_the_rest_are_still_reported():
    results = run_selftest("cpu", stages=["bits", "speed"], time_limit=0)
    assert [(each.stage, each.passed) for each in results] == [("bits", False), ("speed", False)]
    assert "out of time" in results[0].detail


def test_a_stage_that_overruns_takes_the_processes_that_it_started_with_it():
    script = "import subprocess as s; child = s.Popen(['sleep', '100']); print(flush=True); child.wait()"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as stage:
        stage.stdout.readline()
        kill_with_descendants(stage.pid)
        stage.communicate(timeout=30)  # a surviving child would hold the pipe open


@pytest.mark.parametrize(
    ("word", "message"),
    [("device=cuda:99", "sees"), ("device=gpu", '"cuda:N" or "cpu"'), ("stages=kernel", "kernels")],
)
def test_bad_input_is_refused_at_once(cli, word, message):
    run = cli("selftest", word)
    assert run.status == 2 and message in run.err


class RowCountMatters(ReferenceBackend):
    def linear(self, x, weight, out, tile):
        super().linear(x, weight, out, tile)
        if len(x) == 17:
            out.copy_(torch.nextafter(out, out + 1))


class ReplaySkipsSampling(ReferenceBackend):
    replaying = False

    def capture(self, step):
        def replay():
            self.replaying = True
            step()
            self.replaying = False

        return replay

    def sample(self, *arguments, **options):
        if not self.replaying:
            super().sample(*arguments, **options)


class UnscaledSoftmax(ReferenceBackend):
    def softmax(self, scores, out):
        out.copy_(scores.softmax(-1) * 1.01)


@pytest.mark.parametrize(
    ("stage", "faulty", "failure"),
    [
        (bits, RowCountMatters, "logits of 17 rows"),
        (replay, ReplaySkipsSampling, "1 x 1 rows"),
        (kernels, UnscaledSoftmax, "softmax over"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, stage, faulty, failure):
    monkeypatch.setattr(Scope, "open", lambda scope, **_: faulty(scope.numerics))
    failures = (finding.name for finding in stage.run(scope_for("cpu")) if finding.status == "fail")
    assert next(failures).startswith(failure)
