"""The self-test's own code, run on the cpu back end at small shapes."""

import json
import os
import subprocess
import sys
import sysconfig
from dataclasses import replace
from functools import partial
from importlib.metadata import distribution
from itertools import combinations, product
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from ssd_kernels.formats import ROUNDED
from ssd_kernels.profiling import check_case, sampling_cases
from ssd_kernels.reference import ReferenceBackend
from ssd_kernels.settings import Column
from ssd_runtime.workers.child import start_child
from ssd_runtime.workers.process import kill_with_descendants
from ssd_tune.selftest import run_selftest, runner
from ssd_tune.selftest.result import StageResult
from ssd_tune.selftest.scope import Scope, scope_for
from ssd_tune.selftest.stages import STAGES, bits, families, formats, kernels, replay, speed
from ssd_tune.selftest.tile_sets import pairwise
from ssd_tune.selftest.worker import findings

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def one_thread():
    """These operands are too small for torch's threads, which only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def required(name, found):
    """Adds a distribution to `found`, with all that it needs. Older transformers need no pydantic."""
    package = distribution(name)
    if package.name != "pydantic" and found.setdefault(package.name, package) is package:
        for each in map(Requirement, package.requires or ()):
            if each.marker is None or each.marker.evaluate({"extra": ""}):
                required(each.name, found)


@pytest.fixture
def bare_python(tmp_path):
    """The Python of an environment that has torch, Triton, transformers and what they require."""
    pytest.importorskip("triton")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    site, found = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "bare"})), {}
    for name in ("torch", "triton", "transformers"):
        required(name, found)
    tops = {file.parts[0]: package for package in found.values() for file in package.files}
    for top in tops.keys() - {"..", "__pycache__"}:
        (site / top).symlink_to(tops[top].locate_file(top))
    return tmp_path / "bare/bin/python"


def test_every_stage_but_the_search_runs_from_a_bare_checkout(bare_python, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def python(*words):
        return subprocess.run(
            [bare_python, *words], cwd=ROOT, env=environment, capture_output=True, text=True
        )

    assert all(python("-c", f"import {name}").returncode for name in ("ssd_runtime", "psutil", "pydantic"))
    run = python("-m", "ssd_tune", "selftest", "device=cpu", "json=true", f"out={tmp_path / 'out.jsonl'}")
    assert run.returncode == 0, run.stderr
    results = json.loads(run.stdout)["results"]
    assert results == [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    statuses = {stage: {each["status"] for each in results if each["stage"] == stage} for stage in STAGES}
    assert statuses.pop("search") == {"skip"} and statuses.pop("speed") == {"info"}
    assert all(each - {"info"} == {"pass"} for each in statuses.values()), statuses
    assert results[0]["stage"] == "machine"
    assert sum("ours takes" in each["detail"] for each in results) == 6 * 4
    gpu_only = python("-c", "import sys; sys.path += ['kernels']; import ssd_kernels.triton.cuda")
    assert gpu_only.returncode == 0, gpu_only.stderr


STAND_IN = """
import json, os, sys, time
def say(name): print(json.dumps([name, "pass", "", 0]), flush=True)
say("first")
if sys.argv[1] == "kernels":
    sys.exit("a device fault")
if sys.argv[1] == "bits":
    while "bits" not in open(os.environ["RESULTS"]).read():
        time.sleep(0.01)
    say("after the first was written")
if sys.argv[1] == "speed":
    time.sleep(100)
"""


@pytest.fixture
def stand_in_stages(tmp_path, monkeypatch):
    """Stages that die, wait to see their first result in the file, and hang."""
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("RESULTS", str(tmp_path / "out.jsonl"))
    monkeypatch.setattr(
        runner, "start_child", lambda _, *words, **more: start_child("stand_in", *words, **more)
    )


def test_a_result_is_written_while_its_stage_still_runs(cli, stand_in_stages, tmp_path):
    (tmp_path / "out.jsonl").write_text('{"name": "earlier"}\n')
    run = cli("selftest", "device=cpu", "stages=bits", f"out={tmp_path / 'out.jsonl'}")
    names = [json.loads(line)["name"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert (run.status, names) == (0, ["earlier", "first", "after the first was written"])


def test_a_stage_that_dies_or_hangs_keeps_its_results_and_leaves_time_for_the_next(stand_in_stages):
    results = run_selftest("cpu", stages=["kernels", "speed", "search"], time_limit=6)
    assert [(each.stage, each.passed) for each in results] == [
        *(("kernels", True), ("kernels", False), ("speed", True), ("speed", False), ("search", True))
    ]
    assert "a device fault" in results[1].detail and "out of time" in results[3].detail


def test_a_part_that_raises_does_not_stop_the_next():
    found = list(findings([lambda: 1 / 0, lambda: [StageResult("next", "pass", "")]]))
    assert [each.status for each in found] == ["fail", "pass"] and "ZeroDivisionError" in found[0].detail


def test_a_goal_passes_only_if_it_is_met_where_it_applies():
    statuses = [speed.goal("", "", met, judged).status for met, judged in product((True, False), repeat=2)]
    assert statuses == ["pass", "info", "info", "info"]


def test_few_tiles_hold_every_pair_of_values():
    choices = {"a": range(6), "b": range(4), "c": range(3), "d": range(2), "e": range(2), "f": range(1)}
    tiles = list(pairwise(choices))
    assert len(tiles) < 30
    for one, other in combinations(choices, 2):
        assert {(tile[one], tile[other]) for tile in tiles} == set(product(choices[one], choices[other]))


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
    [
        ("device=cuda:99", "sees"),
        ("device=gpu", '"cuda:N" or "cpu"'),
        ("stages=kernel", "kernels"),
        (f"device=cpu out={__file__}/results", "out="),
    ],
)
def test_bad_input_is_refused_at_once(cli, word, message):
    run = cli("selftest", *word.split())
    assert run.status == 2 and message in run.err


class RowCountMatters(ReferenceBackend):
    def linear(self, x, weight, out, tile):
        super().linear(x, weight, out, tile)
        if len(x) == 17:
            out.copy_(torch.nextafter(out, out + 1))


class IgnoresPacking(ReferenceBackend):
    def attention(self, shape, queries, layout, *others):
        super().attention(shape, queries, replace(layout, packing=None), *others)


class TakesScratchSlotsAsAdjacent(ReferenceBackend):
    def attention(self, shape, queries, layout, *others):
        if scratch := layout.scratch:
            slots = scratch.slots[:, :1] + torch.arange(scratch.stride)
            layout = replace(layout, scratch=replace(scratch, slots=slots))
        super().attention(shape, queries, layout, *others)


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


class FastPathMatters(ReferenceBackend):
    fast_paths = ("quick",)

    def linear(self, x, weight, out, tile):
        super().linear(x, weight, out, tile)
        out.copy_(torch.nextafter(out, out + 1))


class FusedRopeRoundsLess(ReferenceBackend):
    def linear_rope(self, x, weight, qkv, *others):
        super().linear_rope(x, weight, qkv, *others)
        qkv.copy_(torch.nextafter(qkv, qkv + 1))


class UnscaledSoftmax(ReferenceBackend):
    def softmax(self, scores, out):
        out.copy_(scores.softmax(-1) * 1.01)


class MisreadsTheLastScale(ReferenceBackend):
    def pack(self, shape, matrix, bias=None):
        weight = super().pack(shape, matrix, bias)
        weight.scale[-1, -1] *= 2
        return weight


class QuantisedTileMatters(ReferenceBackend):
    def tile_choices(self, shape):
        return {"a": (0, 1)}

    def default_tile(self, shape, rows):
        return {"a": 0}

    def linear(self, x, weight, out, tile):
        super().linear(x, weight, out, tile)
        if weight.shape.quantization and tile["a"]:
            out.copy_(torch.nextafter(out, out + 1))


class OnePairOfValuesMatters(ReferenceBackend):
    def tile_choices(self, shape):
        return {"a": (0, 1, 2), "b": (0, 1)}

    def default_tile(self, shape, rows):
        return {"a": 0, "b": 0}

    def linear(self, x, weight, out, tile):
        super().linear(x, weight, out, tile)
        if weight.shape.gated and tile == {"a": 1, "b": 1}:
            out.copy_(torch.nextafter(out, out + 1))


class ExpertsOtherRowsMatter(ReferenceBackend):
    def expert_linear(self, x, weight, routing, out, tile):
        super().expert_linear(x, weight, routing, out, tile)
        if routing.starts.diff().max() == 1:
            out.copy_(torch.nextafter(out, out + 1))


class WindowIsOneLonger(ReferenceBackend):
    def attention(self, shape, *others):
        super().attention(replace(shape, window=shape.window and shape.window + 1), *others)


@pytest.mark.parametrize(
    ("stage", "part", "faulty", "failure"),
    [
        (bits, 6, RowCountMatters, "logits of 17 rows"),
        (bits, 6, IgnoresPacking, "logits of a packed step"),
        (bits, 6, TakesScratchSlotsAsAdjacent, "logits in a tree"),
        (bits, 4, OnePairOfValuesMatters, "linear/bf16/64x128/gated under {'a': 1, 'b': 1}"),
        (bits, 7, FastPathMatters, "1 rows replayed with fast paths (quick)"),
        (bits, 8, FusedRopeRoundsLess, "linear_rope at 1 rows"),
        (formats, 0, QuantisedTileMatters, f"linear/{ROUNDED['int4']}/64x64 under {{'a': 1}}"),
        (formats, 1, RowCountMatters, "logits of 17 rows"),
        (formats, 2, MisreadsTheLastScale, "rounding to int8"),
        (formats, 3, MisreadsTheLastScale, f"linear/{ROUNDED['int4']}/64x128 at 1 to 13 rows"),
        (families, 4, ExpertsOtherRowsMatter, "experts: logits of 1 rows"),
        (families, 7, WindowIsOneLonger, "windowed: attention/4x2x16/window7"),
        (replay, 0, ReplaySkipsSampling, "1 x 1 rows"),
        (kernels, 1, UnscaledSoftmax, "softmax over"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, stage, part, faulty, failure):
    def opened(scope, fast_paths=True, **_):
        return faulty(scope.numerics) if fast_paths else ReferenceBackend(scope.numerics)

    monkeypatch.setattr(bits, "MOST_ROWS", 20)  # the reference is slow
    monkeypatch.setattr(bits, "_LENGTH", 22)
    monkeypatch.setattr(bits, "_ROW_COUNTS", (1, 17))
    monkeypatch.setattr(Scope, "open", opened)
    failures = (each.name for each in stage.parts(scope_for("cpu"))[part]() if each.status == "fail")
    assert next(failures).startswith(failure)


class DropsTheLastToken(ReferenceBackend):
    def process_logits(self, logits, layout, settings, history, scores):
        super().process_logits(logits, layout, settings, history, scores)
        row = scores[
            layout.width * int(settings.view(torch.float32)[:, Column.TOP_P].sub(0.8).abs().argmin())
        ]
        row[row.nan_to_num(neginf=torch.inf).argmin()] = -torch.inf


def test_top_p_may_differ_only_in_a_token_at_which_the_sum_is_the_limit():
    numerics, vocabulary = scope_for("cpu").numerics, 151_936
    rounding = kernels.ShiftedTopP(numerics, 2e-6)
    assert check_case(rounding, partial(sampling_cases.process_logits, vocabulary=vocabulary)) == 1
    assert kernels.process_logits_error(rounding, vocabulary) == 0
    assert kernels.process_logits_error(DropsTheLastToken(numerics), vocabulary) == 1
