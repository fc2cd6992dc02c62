"""The first release's study.log opens, and resumes when the question, the space and the machine match."""

import shlex
import shutil
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import optuna
import pytest

from ssd_runtime.frozen import read_frozen
from ssd_tune.results.search_record import read_record
from ssd_tune.search.passes import plan, probe
from ssd_tune.search.passes.optimize.sampler import GainSampler
from ssd_tune.search.passes.predict import Predictor
from ssd_tune.search.pipeline import open_resources
from ssd_tune.search.settings import SearchSettings
from ssd_tune.search.space import SearchSpace
from ssd_tune.search.study import studies
from ssd_tune.search.study.storage import JOURNAL, open_storage
from ssd_tune.settings import load_settings
from support.simulation.small import SMALL_SPACE, small_search

RELEASED = Path(__file__).parents[1] / "fixtures" / "released-1"
RECORD = read_record(RELEASED)
ITS_DEFAULTS = (
    *("space.draft_length=[1,2,3,4,5,6,7,8]", "workload.set_size=24"),
    *("space.proposer=[model]", "space.tree_nodes=[0]", "space.min_confidence=[0]"),
)


@pytest.fixture
def resume(monkeypatch, tmp_path):
    """Repeats the recorded command on a copy of its study, with its machine and software standing in."""
    shutil.copy(RELEASED / JOURNAL, tmp_path)
    monkeypatch.setattr(plan, "software_versions", lambda *_: read_frozen(RELEASED / "tuned.json").software)

    @contextmanager
    def run(*words, machine=RECORD.machine):
        monkeypatch.setattr(probe, "probe_machine", lambda: machine)
        recorded = [word for word in shlex.split(RECORD.command)[2:] if not word.startswith("out=")]
        settings = load_settings(SearchSettings, [*recorded, *ITS_DEFAULTS, *words, f"out={tmp_path}"])
        problem = plan.plan(probe.probe(settings))
        with studies.quiet_optuna(), open_resources(settings, problem, 0, None, None) as resources:
            yield problem, resources

    return run


def trials_by_study(folder):
    with open_storage(None, folder) as storage:
        return {each.study_name: each.n_trials for each in optuna.get_all_study_summaries(storage)}


def test_the_same_command_resumes_with_every_trial(resume, tmp_path):
    before = trials_by_study(tmp_path)
    with resume() as (problem, resources):
        history, deployments = resources.studies.history, {each.name: each for each in problem.deployments}
        candidates = [each.candidate(deployments[each.site]) for each in history.results]
        estimates = Predictor(problem).with_trials(history).estimate(candidates, own=True)
    assert [(r.strategy, r.concurrency, r.tiles, r.predicted, r.raw) for r in history.results] == [
        (t.strategy, t.concurrency, t.tiles, t.predicted, t.raw) for t in RECORD.trials
    ]
    for candidate, result in zip(candidates, history.results, strict=True):
        assert 0.5 < estimates.round_seconds(candidate).value / result.seconds_per_round < 2
    assert trials_by_study(tmp_path) == before and sum(before.values()) == len(RECORD.trials)


def test_a_resumed_study_takes_more_trials_of_every_mode(resume, tmp_path):
    with resume() as (problem, resources):
        deployments, results = (
            {each.name: each for each in problem.deployments},
            resources.studies.history.results,
        )
        for result in results:
            candidate, outcome = result.candidate(deployments[result.site]), studies.ScoredTrial(result, 1.0)
            resources.studies.run(
                result.concurrency, GainSampler(problem, [candidate], {}, 0), {candidate: outcome}.get
            )
            resources.studies.add(candidate, outcome)
    assert sum(trials_by_study(tmp_path).values()) == 3 * len(RECORD.trials)


@pytest.mark.parametrize("other", ["question", "space", "machine"])
def test_another_search_starts_afresh_and_keeps_the_old_study(resume, tmp_path, other):
    before = trials_by_study(tmp_path)
    words = {"question": ["deterministic=false"], "space": ["space.draft_length=[2]"], "machine": []}[other]
    cpu = replace(RECORD.machine.cpu, name="Another chip") if other == "machine" else RECORD.machine.cpu
    with resume(*words, machine=replace(RECORD.machine, cpu=cpu)) as (_, resources):
        history = resources.studies.history
    after = trials_by_study(tmp_path)
    assert history.results == () and before.items() < after.items() and len(after) == 4


@studies.quiet_optuna()
def test_a_new_dimension_renames_a_study_only_when_it_is_set(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Later(SearchSpace):
        draft_layers: tuple[int, ...] = (0,)

    storage = optuna.storages.InMemoryStorage()
    small_search(storage=storage)
    monkeypatch.setattr(studies, "SearchSpace", Later)
    small_search(storage=storage, space=Later(**vars(SMALL_SPACE)))
    assert len(storage.get_all_studies()) == 1
    small_search(storage=storage, space=Later(**vars(SMALL_SPACE), draft_layers=(0, 15)))
    assert len(storage.get_all_studies()) == 2
