"""The first release's study.log opens, and resumes when the question, the space and the machine match."""

import shlex
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import optuna
import pytest

from ssd_runtime.frozen import read_frozen
from ssd_tune.results.search_record import read_record
from ssd_tune.search.passes import plan, probe
from ssd_tune.search.passes.confirm.ranking import rank_by_trials
from ssd_tune.search.passes.optimize import PlacementSearch
from ssd_tune.search.pipeline import open_resources
from ssd_tune.search.settings import SearchSettings
from ssd_tune.search.space import SearchSpace
from ssd_tune.search.study import studies
from ssd_tune.search.study.storage import JOURNAL, open_storage
from ssd_tune.settings import load_settings
from support.simulated_runner import SPACE, SimulatedRunner, make_search

RELEASED = Path(__file__).parents[1] / "fixtures" / "released-1"
RECORD = read_record(RELEASED)


@pytest.fixture
def resume(monkeypatch, tmp_path):
    """Repeats the recorded command on a copy of its study, with its machine and software standing in."""
    shutil.copy(RELEASED / JOURNAL, tmp_path)
    monkeypatch.setattr(plan, "software_versions", lambda *_: read_frozen(RELEASED / "tuned.json").software)

    def run(*words, machine=RECORD.machine):
        monkeypatch.setattr(probe, "probe_machine", lambda: machine)
        recorded = [word for word in shlex.split(RECORD.command)[2:] if not word.startswith("out=")]
        settings = load_settings(SearchSettings, [*recorded, *words, f"out={tmp_path}"])
        problem = plan.plan(probe.probe(settings))
        with studies.quiet_optuna(), open_resources(settings, problem, 0, None, None) as resources:
            return resources.studies.history, rank_by_trials(
                problem, PlacementSearch(problem, resources).result()
            )

    return run


def trials_by_study(folder):
    with open_storage(None, folder) as storage:
        return {each.study_name: each.n_trials for each in optuna.get_all_study_summaries(storage)}


def test_the_same_command_resumes_with_every_trial(resume, tmp_path):
    before = trials_by_study(tmp_path)
    history, ranking = resume()
    assert [(r.strategy, r.concurrency, r.tiles, r.predicted, r.raw) for r in history.results] == [
        (t.strategy, t.concurrency, t.tiles, t.predicted, t.raw) for t in RECORD.trials
    ]
    assert {"ar", "sd", "ssd", "winner"} <= ranking.roles.keys()
    assert trials_by_study(tmp_path) == before and sum(before.values()) == len(RECORD.trials)


@pytest.mark.parametrize("other", ["question", "space", "machine"])
def test_another_search_starts_afresh_and_keeps_the_old_study(resume, tmp_path, other):
    before = trials_by_study(tmp_path)
    words = {"question": ["deterministic=false"], "space": ["space.draft_length=[2]"], "machine": []}[other]
    cpu = replace(RECORD.machine.cpu, name="Another chip") if other == "machine" else RECORD.machine.cpu
    history, _ = resume(*words, machine=replace(RECORD.machine, cpu=cpu))
    after = trials_by_study(tmp_path)
    assert history.results == () and before.items() < after.items() and len(after) == 4


@studies.quiet_optuna()
def test_a_new_dimension_renames_a_study_only_when_it_is_set(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Later(SearchSpace):
        tree_nodes: tuple[int, ...] = (0,)

    storage = optuna.storages.InMemoryStorage()
    make_search(SimulatedRunner(), storage=storage)
    monkeypatch.setattr(studies, "SearchSpace", Later)
    make_search(SimulatedRunner(), storage=storage, space=Later(**vars(SPACE)))
    assert len(storage.get_all_studies()) == 1
    make_search(SimulatedRunner(), storage=storage, space=Later(**vars(SPACE), tree_nodes=(0, 15)))
    assert len(storage.get_all_studies()) == 2
