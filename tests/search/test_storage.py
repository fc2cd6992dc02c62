"""The journal file, and a real PostgreSQL on loopback that the test starts."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Barrier

import optuna
import pytest

from ssd_runtime.errors import InputError
from ssd_runtime.policy import Strategy
from ssd_tune.search.interrupts import Interrupts
from ssd_tune.search.passes.optimize.findings import Findings
from ssd_tune.search.passes.optimize.trials import Trials
from ssd_tune.search.passes.predict import Predictor
from ssd_tune.search.pipeline import measure
from ssd_tune.search.study import storage as storage_module
from ssd_tune.search.study.parameters import setup_key
from ssd_tune.search.study.storage import JOURNAL, open_storage
from support.simulation.small import CANDIDATE, SHARED, run_trial, small_search

PASSWORD = "c0rrect-h0rse"


@pytest.fixture(scope="module")
def server(system_program):
    """PostgreSQL refuses to run as root, so root hands it to `nobody`."""
    programs = Path(system_program("initdb", "/usr/lib/postgresql/*/bin")).resolve().parent
    user = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
    folder = Path(tempfile.mkdtemp(prefix="ssd-tune-postgres-"))
    (folder / "password").write_text(PASSWORD)
    for path in (folder, folder / "password") if user else ():
        shutil.chown(path, "nobody")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def run(program, *words):
        command = [programs / program, "-D", "data", *words]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, **user)

    try:
        run("initdb", "-U", "tuner", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "--no-sync")
        run("pg_ctl", "start", "-w", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F")
        try:
            yield f"postgresql://tuner:{PASSWORD}@127.0.0.1:{port}"
        finally:
            run("pg_ctl", "stop", "-m", "immediate")
    finally:
        shutil.rmtree(folder)


@pytest.fixture
def url(server):
    import psycopg

    name = f"search_{os.urandom(4).hex()}"
    with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{server}/{name}"


def test_two_workers_start_together_and_share_their_trials(url, tmp_path_factory):
    both = Barrier(2, timeout=120)

    def work(seed, folder):
        with open_storage(url, folder) as storage:
            problem, resources = small_search(
                seed, deployments=[SHARED], storage=storage, shared=True, seconds=100
            )
            both.wait()
            winner = measure(problem, resources, Interrupts()).ranking.roles["winner"]
            both.wait()
            own = sum(bool(load.rounds) for _, load in resources.runner.runs)
            resources.studies.read_history()
            return winner.mode, own, resources.studies.history.results, len(storage.get_all_studies())

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(work, (0, 1), [tmp_path_factory.mktemp("out") for _ in range(2)])
    assert (first[0], first[3]) == (second[0], second[3]) == ("sd", 1)
    assert first[2] == second[2] and len(first[2]) >= first[1] + second[1] and min(first[1], second[1]) > 1


def test_a_worker_on_other_hardware_is_refused(url, tmp_path):
    with open_storage(url, tmp_path) as storage:
        small_search(storage=storage, shared=True, hardware={"1 GPU": "1 x H100"})
        for other in ({"1 GPU": "1 x A100"}, {"2 cores": "2 cores of A100's host"}):
            with pytest.raises(InputError, match=r"A100.* here, and 1 x H100 there"):
                small_search(storage=storage, shared=True, hardware=other)


DYING_WORKER = """
import os, pathlib, signal, sys, time
from support.simulation.small import run_trial, small_search
from ssd_tune.search.study import storage

storage.HEARTBEAT_SECONDS = 1
with storage.open_storage(sys.argv[1], pathlib.Path(sys.argv[2])) as opened:
    def die(what):
        connection = opened.engine.connect()
        while not connection.exec_driver_sql("SELECT 1 FROM trial_heartbeats").all():
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    run_trial(*small_search(fault=die, storage=opened, shared=True))
"""


def test_a_dead_workers_trial_is_reclaimed(url, tmp_path, monkeypatch):
    tests = str(Path(__file__).parents[1])
    died = subprocess.run([sys.executable, "-c", DYING_WORKER, url, tmp_path], cwd=tests, check=False)
    assert died.returncode == -9

    def states_after_a_trial(heartbeat_seconds):
        monkeypatch.setattr(storage_module, "HEARTBEAT_SECONDS", heartbeat_seconds)
        with open_storage(url, tmp_path) as storage:
            run_trial(*small_search(storage=storage, shared=True))
            return [trial.state.name for trial in optuna.load_study(study_name=None, storage=storage).trials]

    assert states_after_a_trial(1000) == ["RUNNING", "COMPLETE"]
    deadline = time.monotonic() + 60
    while (states := states_after_a_trial(1))[0] == "RUNNING" and time.monotonic() < deadline:
        time.sleep(0.5)
    assert states[0] == "FAIL" and set(states[1:]) == {"COMPLETE"}


def test_the_sampler_passes_over_a_challenger_that_another_worker_is_timing():
    storage = optuna.storages.InMemoryStorage()
    problem, resources = small_search(storage=storage)
    gains = {replace(CANDIDATE, strategy=Strategy("sd", length)): 1 / length for length in (2, 3, 4)}
    best, second, _ = gains
    optuna.load_study(study_name=None, storage=storage).ask().set_user_attr("setup", setup_key(best))
    Trials(Findings(Predictor(problem)), resources, held_out=False).sweep([], gains, 1000)
    assert [candidate for candidate, _ in resources.runner.runs] == [second]


def test_a_wrong_password_is_bad_input_and_is_not_shown(url, cli, tiny_target, tmp_path):
    wrong = url.replace(PASSWORD, "wr0ng-h0rse")
    result = cli("search", f"model.target={tiny_target}", f"storage={wrong}", f"out={tmp_path}")
    assert result.status == 2 and "authentication failed" in result.err and "h0rse" not in result.err


def test_a_real_search_on_postgresql_writes_no_password(url, cli, tiny_target, tmp_path):
    words = "budget=6s", "space.tiles=default", "workload.max_tokens=8", "json=true"
    result = cli("search", f"model.target={tiny_target}", f"storage={url}", f"out={tmp_path}", *words)
    assert result.status == 0 and "tuner:***@127.0.0.1" in result.json["command"]
    assert "there is no draft" in result.json["evidence"]["verdict"]
    written = [(tmp_path / name).read_text() for name in ("tuned.json", "report.json", "report.html")]
    assert not any(PASSWORD in text for text in (result.out, result.err, *written))
    assert not (tmp_path / JOURNAL).exists()


def test_a_journal_survives_a_kill_in_mid_write_and_keeps_machines_and_models_apart(tmp_path):
    with open_storage(None, tmp_path) as storage:
        run_trial(*small_search(storage=storage))
        optuna.load_study(study_name=None, storage=storage).ask()
        with pytest.raises(InputError, match="Another search"), open_storage(None, tmp_path):
            pass
    with (tmp_path / JOURNAL).open("a") as journal:
        journal.write('{"op_code":4,"wor')
    (tmp_path / f"{JOURNAL}.lock").symlink_to(JOURNAL)
    with open_storage(None, tmp_path) as storage:
        states = [trial.state.name for trial in optuna.load_study(study_name=None, storage=storage).trials]
        assert states == ["COMPLETE", "FAIL"]
        assert len(small_search(storage=storage)[1].studies.history.results) == 1
        for other in ({"hardware": {"any": "other"}}, {"study_key": {"target": "other"}}):
            assert small_search(storage=storage, **other)[1].studies.history.results == ()
