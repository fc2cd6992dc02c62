"""Fixtures for every area of the suite."""

import gc
import io
import json
import os
import shutil
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest

import ssd_tune.cache
from ssd_tune.cli.main import main

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_collection_modifyitems(items):
    """Starts with the longest files. One that started last would leave the other process idle."""
    items.sort(key=lambda item: item.path.parent.name != "triton_backend")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Each test claims cores in its own folder, so that tests which run side by side do not meet."""
    with tempfile.TemporaryDirectory(prefix="ssd-tune-locks-") as folder:
        os.environ["SSD_TUNE_LOCK_DIR"] = folder
        return (yield)


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Closing an engine collects garbage. This spares it the libraries' objects, which take 0.3 s a time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    """The folder of a tiny random Llama. Shared, so never change it."""
    from support.checkpoints import make_checkpoint

    return make_checkpoint(tmp_path_factory.mktemp("tiny-target"))


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory, tiny_target):
    """A draft that agrees with `tiny_target` only part of the time."""
    from support.checkpoints import make_checkpoint

    return make_checkpoint(tmp_path_factory.mktemp("tiny-draft"), seed=1, like=tiny_target, noise=0.1)


@pytest.fixture(scope="session", autouse=True)
def _private_pass_cache(tmp_path_factory):
    """No test in this process touches the user's pass cache. Compiled kernels stay shared."""
    folder = tmp_path_factory.mktemp("passes")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ssd_tune.cache, "default_folder", lambda: folder)
        yield


@pytest.fixture(autouse=True)
def pass_cache_folder(_private_pass_cache, tmp_path_factory, monkeypatch):
    """Each test starts with an empty pass cache. A subprocess needs `cache_dir=` for that."""
    folder = tmp_path_factory.getbasetemp() / f"passes-{os.urandom(6).hex()}"
    monkeypatch.setattr(ssd_tune.cache, "default_folder", lambda: folder)
    return folder


@pytest.fixture(scope="module")
def budget_counts_jobs():
    """Makes each job take one second of a search's budget, so that a busy machine cuts no pass short."""
    from ssd_tune.search.worker.client import SubprocessRunner

    jobs, ask = [], SubprocessRunner._ask

    def counting(runner, *arguments, **named):
        jobs.append(None)
        return ask(runner, *arguments, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SubprocessRunner, "_ask", counting)
        patch.setattr(SubprocessRunner, "now", lambda _: float(len(jobs)))
        yield


@dataclass(frozen=True)
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="session")
def cli():
    """Runs a command in this process: `cli("plan", "model=smollm2", "json=true").json`."""

    def run(*words):
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            status = main([str(word) for word in words])
        return CommandResult(status, out.getvalue(), err.getvalue())

    return run


@pytest.fixture(scope="session")
def shared():
    """Public data that is kept beside the repository, not in it."""
    if not SHARED.is_dir():
        pytest.skip("needs the folder `shared` beside the repository")
    return SHARED


@pytest.fixture(scope="session")
def system_program():
    """`system_program("initdb", "/usr/lib/postgresql/*/bin")` is its path. CI must have it; others skip."""

    def find(name, *folder_patterns):
        folders = [str(path) for each in folder_patterns for path in Path("/").glob(each.lstrip("/"))]
        if path := shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), *folders])):
            return path
        if os.environ.get("CI") == "true":
            pytest.fail(f"{name} is not installed, and CI must run this test")
        pytest.skip(f"needs {name}")

    return find
