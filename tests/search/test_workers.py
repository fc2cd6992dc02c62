"""The real runner: worker processes, their faults, and placements on stand-in GPUs."""

import os
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from ssd_runtime.frozen import read_frozen
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.policy import Strategy
from ssd_tune.measure import Load
from ssd_tune.measure.engine_pool import EnginePool
from ssd_tune.measure.equality import Difference
from ssd_tune.plan import Demand
from ssd_tune.search import search
from ssd_tune.search.candidates import Candidate
from ssd_tune.search.passes.plan.deployments import plan_deployments
from ssd_tune.search.passes.predict import Predictor
from ssd_tune.search.runner import RunFailed, TileJob
from ssd_tune.search.space import SearchSpace
from ssd_tune.search.worker.client import SubprocessRunner
from ssd_tune.settings import ModelSettings
from support.nvml import h100_node, install, install_host

LOAD = Load([[256, *b"Why is the sky blue?"]], 40, ignore_eos=True)


def descendants():
    return {each.pid for each in psutil.Process().children(recursive=True) if each.status() != "zombie"}


@pytest.fixture
def deployments(monkeypatch, tiny_target, tiny_draft):
    install_host(monkeypatch, cores=2, can_pin=False)
    install(monkeypatch, h100_node(), visible="")
    model = ModelSettings(target=tiny_target, draft=(tiny_draft,))
    found = plan_deployments(model, probe_machine(), Demand(2, 128), SearchSpace(), deterministic=True)
    return {deployment.placement.draft: deployment for deployment in found}


def test_figures_from_the_reference_back_end_are_marked(deployments, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))  # no C compiler
    monkeypatch.delenv("CC", raising=False)
    with closing(SubprocessRunner(120, tmp_path)) as runner:
        runner.load(deployments["shared"])
    (warning,) = runner.warnings
    assert "cpu back end cannot run" in warning and "reference" in warning


def test_folders_whose_names_are_not_utf8_reach_the_worker(deployments, tmp_path):
    folder, deployment = tmp_path / os.fsdecode(b"caf\xe9"), deployments["shared"]
    job = TileJob(0.5, [1], [1], {"target": "cpu", "draft": "cpu"}, inherited=None)
    with closing(SubprocessRunner(120, folder, folder)) as runner:
        runner.tune_tiles(deployment, job)
    assert list((folder / "kernels").glob("*.so"))


def test_each_fault_is_named_and_costs_one_worker(deployments, monkeypatch):
    monkeypatch.setattr(SubprocessRunner, "module", "support.faulty_trial_worker")
    monkeypatch.setattr(
        SubprocessRunner,
        "_timeout",
        lambda _, candidate, load: 1 if candidate.strategy.lookahead == 12 else 120,
    )
    before = descendants()
    with closing(SubprocessRunner(120)) as runner:
        for place, length, kind, cause in [
            ("shared", 11, "crashed", "died of signal 14"),
            ("shared", 12, "hung", "was silent for 1 s"),
            ("shared", 13, "out_of_memory", "ran out of memory"),
            ("cpu", 14, "invalid", "draft worker died"),
        ]:
            with pytest.raises(RunFailed, match=cause) as caught:
                runner.run(Candidate(deployments[place], Strategy("sd", length), 1), LOAD)
            assert (caught.value.kind, caught.value.while_loading) == (kind, False)
            assert descendants() == before

        deployment = deployments["shared"]
        for load in (LOAD, replace(LOAD, temperature=1.0, seed=2**40 + 5)):
            sample = runner.run(Candidate(deployment, Strategy("sd", 2), 1), load)
            # The first round, of up to three tokens, waits for the draft's prefill and is not timed.
            assert sample.requests[0].tokens == 40 and 36 <= sample.decode_tokens <= 38 and sample.accepted
        # A token's gap to its rival is the same whichever is named first, and the chosen one never trails.
        tokens = sample.requests[0].token_ids
        greedy = runner.run(Candidate(deployment, Strategy("ar"), 1), LOAD).requests[0].token_ids
        at = next(index for index, pair in enumerate(zip(tokens, greedy, strict=True)) if pair[0] != pair[1])
        plain, difference = (
            Candidate(deployment, Strategy("ar"), 1),
            Difference(0, tokens[:at], (tokens[at], greedy[at])),
        )
        gaps = [runner.score_gap(plain, each, difference) for each in (LOAD, load)]
        assert 0 < min(gaps) < max(gaps) < 20
        assert runner.score_gap(plain, LOAD, replace(difference, tokens=(tokens[at], tokens[at]))) == 0
    assert descendants() == before


def test_a_whole_search_over_stand_in_gpus_restarts_its_workers(
    monkeypatch, tiny_target, tiny_draft, tmp_path, budget_counts_jobs
):
    install(monkeypatch, h100_node(2), on_cpu=True)
    install_host(monkeypatch, cores=8)
    loads, ask = [], SubprocessRunner._ask

    def counting(runner, deployment, name, *rest, **arguments):
        loads.extend([str(deployment.placement)] * (name == "load"))
        return ask(runner, deployment, name, *rest, **arguments)

    def two_ranks_look_fastest(self, candidate, speed, metrics=Predictor.metrics):
        return metrics(self, candidate, speed * 1000 ** (candidate.deployment.placement.ranks - 1))

    monkeypatch.setattr(SubprocessRunner, "_ask", counting)
    monkeypatch.setattr(EnginePool, "fit_together", lambda _, deployments: len(deployments) < 2)
    monkeypatch.setattr(Predictor, "metrics", two_ranks_look_fastest)
    before = descendants()
    space = {"space.draft_placement": ["shared", "gpu"], "space.draft_length": [2], "space.tiles": "default"}
    models = {"model.target": tiny_target, "model.draft": tiny_draft, "workload.max_tokens": 12}
    record = search(
        space | models, space="quick", budget="150s", out=tmp_path, max_batch=2, trial_timeout=120
    )

    assert descendants() == before
    # Real timings decide whether a second visit is worth its load, so each may have one.
    assert set(loads) == {"1 GPU + 1 GPU", "2 GPUs, shared"} and max(map(loads.count, loads)) <= 2
    assert {trial.state for trial in record.trials} == {"complete"}
    assert {each.outputs for each in record.evidence.contenders} == {"equal"}
    assert str(record.evidence.contender("ssd").placement) == "1 GPU + 1 GPU"
    assert "H100" in read_frozen(record.config_path).hardware.target.name
