from dataclasses import replace

import pytest

from ssd_runtime.frozen import freeze, write_frozen
from ssd_runtime.hardware.defaults import default_spec
from ssd_runtime.placement import Placement
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import ModelSource
from ssd_tune.measure import Interval, Speed
from ssd_tune.results.evidence import Contender, Evidence, Result, WorkloadSummary
from ssd_tune.workloads import load_workload


@pytest.fixture(scope="session")
def prompts_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "own.jsonl"
    path.write_text("".join(f'{{"prompt": "Question {n}?"}}\n' for n in range(12)))
    return path


@pytest.fixture(scope="session")
def sd_spec(tiny_target, tiny_draft):
    models = ModelSource(tiny_target), ModelSource(tiny_draft)
    placement = Placement("cpu", 1, 1, "shared")
    return default_spec(
        *models, Policy.always(Strategy("sd", 3)), placement=placement, max_batch=2, max_context=64
    )


@pytest.fixture
def tuned(tmp_path, sd_spec, prompts_file):
    """Writes an SD config whose evidence claims `speed`. Absurd claims keep the clock out of it."""

    def write(name="tuned.json", speed=0.001, spec=sd_spec, baselines=None, objective="latency", **changes):
        result = Result(Speed(1, 2, Interval(speed), speed, tokens_per_round=2.0), None, speed)
        winner = Contender("winner", spec.placement, None, spec.policy, "SD", (result,))
        workload = WorkloadSummary("own.jsonl", load_workload(path=prompts_file).digest, 64, 0.0, (1,), 12)
        evidence = Evidence("", objective, workload, True, (winner,), 0, 0.0).to_json()
        write_frozen(
            replace(freeze(spec, evidence=evidence, baselines=baselines), **changes), tmp_path / name
        )
        return tmp_path / name

    return write
