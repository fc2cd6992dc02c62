"""The real rig: worker processes, their faults, and placements on stand-in GPUs."""

from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from ssd_runtime.frozen import read_frozen
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.policy import Strategy
from ssd_runtime.spec import Options
from ssd_tune.measure import Load
from ssd_tune.plan import Demand
from ssd_tune.search import search, tour, worker_rig
from ssd_tune.search.rig import RunFailed
from ssd_tune.search.site import Setup
from ssd_tune.search.sites import plan_sites
from ssd_tune.search.space import SearchSpace
from ssd_tune.search.worker_rig import WorkerRig
from ssd_tune.settings import ModelSettings
from support.nvml import h100_node, install, install_host

LOAD = Load([[256, *b"Why is the sky blue?"]], 40, ignore_eos=True)


def descendants():
    return {each.pid for each in psutil.Process().children(recursive=True) if each.status() != "zombie"}


@pytest.fixture
def sites(monkeypatch, tiny_target, tiny_draft):
    install_host(monkeypatch, cores=2, can_pin=False)
    install(monkeypatch, h100_node(), visible="")
    model = ModelSettings(target=tiny_target, draft=(tiny_draft,))
    found = plan_sites(model, probe_machine(), Demand(2, 128), SearchSpace(), deterministic=True)
    return {site.placement.draft: site for site in found}


def test_figures_from_the_reference_back_end_are_marked(sites, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))  # no C compiler
    with closing(WorkerRig(Options(), 120, None)) as rig:
        rig.load(sites["shared"])
    (warning,) = rig.warnings
    assert "cpu back end cannot run" in warning and "reference" in warning


def test_each_fault_is_named_and_costs_one_worker(sites, monkeypatch):
    monkeypatch.setattr(WorkerRig, "module", "support.faulty_trial_worker")
    monkeypatch.setattr(
        WorkerRig, "_timeout", lambda _, setup, load: 1 if setup.strategy.lookahead == 12 else 120
    )
    before = descendants()
    with closing(WorkerRig(Options(), 120, None)) as rig:
        for place, length, kind, cause in [
            ("shared", 11, "crashed", "died of signal 15"),
            ("shared", 12, "hung", "was silent for 1 s"),
            ("shared", 13, "out_of_memory", "ran out of memory"),
            ("cpu", 14, "invalid", "draft worker died"),
        ]:
            with pytest.raises(RunFailed, match=cause) as caught:
                rig.run(Setup(sites[place], Strategy("sd", length), 1), LOAD)
            assert (caught.value.kind, caught.value.while_loading) == (kind, False)
            assert descendants() == before

        site = sites["shared"]
        for load in (LOAD, replace(LOAD, temperature=1.0, seed=2**40 + 5)):
            sample = rig.run(Setup(site, Strategy("sd", 2), 1), load)
            assert sample.decode_tokens == 39 and sample.accepted
        # A token's gap to its rival is the same whichever is named first, and the chosen one never trails.
        tokens = sample.requests[0].token_ids
        greedy = rig.run(Setup(site, Strategy("ar"), 1), LOAD).requests[0].token_ids
        at = next(index for index, pair in enumerate(zip(tokens, greedy, strict=True)) if pair[0] != pair[1])
        gaps = [rig.margin(site, each, 0, tokens[:at], (tokens[at], greedy[at])) for each in (LOAD, load)]
        assert 0 < min(gaps) < max(gaps) < 20
        assert rig.margin(site, LOAD, 0, tokens[:at], (tokens[at], tokens[at])) == 0
    assert descendants() == before


def test_a_whole_search_over_stand_in_gpus_restarts_its_workers(
    monkeypatch, tiny_target, tiny_draft, tmp_path
):
    install(monkeypatch, h100_node(2), on_cpu=True)
    install_host(monkeypatch, cores=8)
    loads, ask = [], WorkerRig._ask

    def counting(rig, site, name, *rest, **arguments):
        loads.extend([str(site.placement)] * (name == "load"))
        return ask(rig, site, name, *rest, **arguments)

    def two_ranks_look_fastest(self, setup, speed, merit=tour.Tour.merit):
        return merit(self, setup, speed * 1000 ** (setup.site.placement.ranks - 1))

    monkeypatch.setattr(WorkerRig, "_ask", counting)
    monkeypatch.setattr(worker_rig.WorkerRig, "fit_together", lambda _, sites: len(sites) < 2)
    monkeypatch.setattr(tour.Tour, "merit", two_ranks_look_fastest)
    before = descendants()
    space = {"space.draft_placement": ["shared", "gpu"], "space.draft_length": [2], "space.tiles": "default"}
    models = {"model.target": tiny_target, "model.draft": tiny_draft, "workload.max_tokens": 12}
    record = search(space | models, space="quick", budget="10s", out=tmp_path, max_batch=2, trial_timeout=120)

    assert descendants() == before
    visited = list(dict.fromkeys(loads))
    assert sorted(visited) == ["1 GPU + 1 GPU", "2 GPUs, shared"]
    assert loads[:2] == visited and len(loads) > 2  # once each for the search, then in blocks to confirm
    assert {trial.state for trial in record.trials} == {"complete"}
    assert {each.outputs for each in record.evidence.contenders} == {"equal"}
    assert str(record.evidence.contender("ssd").placement) == "1 GPU + 1 GPU"
    assert "H100" in read_frozen(record.config_path).hardware.target.name
