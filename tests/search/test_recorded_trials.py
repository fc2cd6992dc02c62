"""Seeded simulated searches make the decisions that are recorded in fixtures/simulated-searches.json.

After a change that is meant to alter those decisions, record them again:

    PYTHONPATH=tests python tests/search/test_recorded_trials.py
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

import ssd_tune.cache
from ssd_tune.search.candidates import Candidate
from ssd_tune.search.passes.freeze.verdict import verdict
from ssd_tune.search.study.studies import quiet_optuna
from support.simulated_runner import SHARED, SPLIT, SimulatedRunner, make_deployment, simulate

RECORDED = Path(__file__).parents[1] / "fixtures" / "simulated-searches.json"
SSD_WINS = {"stream": {1: 0.1, 2: 0.1}, "row": {1: 0.012, 2: 0.012}, "draft_stream": 0.01}
LARGE = [replace(each, memory={"host": 0.7}) for each in (SHARED, SPLIT)]
TWO_DRAFTS = [make_deployment(each.placement, name) for each in (SHARED, SPLIT) for name in ("poor", "good")]


def crashes_at_length_5(what):
    return "crashed" if isinstance(what, Candidate) and what.strategy.lookahead == 5 else None


SCENARIOS = {
    "sd wins": ({"seed": 0}, {}),
    "ssd wins": ({"seed": 1, **SSD_WINS}, {}),
    "drift": ({"seed": 2, "slowness": lambda seconds: 1 + seconds / 300}, {}),
    "crashes": ({"seed": 3, "fault": crashes_at_length_5}, {"seconds": 150}),
    "one engine fits": ({"seed": 4, **SSD_WINS}, {"deployments": LARGE}),
    "two drafts": ({"seed": 5, "acceptance": {"poor": 0.6, "good": 0.8}}, {"deployments": TWO_DRAFTS}),
    "limits": ({"seed": 6}, {"seconds": 500, "concurrency": (1, 4), "kind": "goodput", "ttft_ms": 2000}),
}


def decisions(scenario):
    machine, settings = SCENARIOS[scenario]
    runner = SimulatedRunner(**machine)
    measured = simulate(runner, **settings)
    return {
        "trials": [
            f"{each.site}: {each.strategy.label} at {each.concurrency}, {each.failure or each.rounds}"
            for each in measured.history.results
        ],
        "runs": len(runner.runs),
        "seconds": round(runner.clock, 1),
        "roles": {role: f"{each.label} on {each.placement}" for role, each in measured.ranking.roles.items()},
        "verdict": verdict(measured),
    }


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_seeded_search_makes_the_recorded_decisions(scenario):
    assert decisions(scenario) == json.loads(RECORDED.read_text())[scenario]


if __name__ == "__main__":
    found = {}
    for name in SCENARIOS:
        with tempfile.TemporaryDirectory() as empty, quiet_optuna():
            ssd_tune.cache.default_folder = lambda empty=empty: Path(empty)
            found[name] = decisions(name)
    RECORDED.write_text(json.dumps(found, indent=1, ensure_ascii=False) + "\n")
