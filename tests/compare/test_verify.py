from dataclasses import replace

import pytest

from ssd_runtime.hardware.key import DeviceKey, HardwareKey
from ssd_runtime.placement import Placement
from ssd_tune.compare.runner import BenchRunner
from ssd_tune.compare.verify import check_speed
from ssd_tune.measure import Interval, Speed
from ssd_tune.measure.interference import InterferenceMonitor


@pytest.fixture
def verify(cli, prompts_file):
    def run(path, *words):
        result = cli("verify", f"config={path}", f"workload.path={prompts_file}", "json=true", *words)
        checks = result.json["checks"]
        assert [check["name"] for check in checks] == ["machine", "tokens", "speed"]
        return result.status, [check["status"] for check in checks], " ".join(c["detail"] for c in checks)

    return run


def test_a_config_that_holds(verify, tuned):
    status, answers, details = verify(tuned())
    assert (status, answers) == (0, ["pass"] * 3)
    assert "3 of 3 answers" in details
    assert "scaled" not in details


def test_lost_speed_fails_alone_and_other_work_is_named(verify, tuned, monkeypatch):
    monkeypatch.setattr(InterferenceMonitor, "disturbance", lambda _: "a neighbour ran")
    status, answers, details = verify(tuned(speed=1e12))
    assert (status, answers) == (1, ["pass", "pass", "fail"])
    assert "In 2 of 2 runs a neighbour ran" in details


def test_other_hardware_fails_alone(verify, tuned, caplog):
    status, answers, details = verify(tuned(hardware=HardwareKey(DeviceKey("cpu", "Old chip", 1, "avx2"))))
    assert (status, answers) == (1, ["fail", "pass", "pass"])
    assert "tuned on 1 core of Old chip" in details
    assert "'hardware' is allowed" not in caplog.text


@pytest.mark.parametrize(
    ("deterministic", "order", "status", "answer"),
    [(True, {}, 1, "fail"), (False, {}, 1, "fail"), (False, {"sum_order": None}, 0, "warn")],
)
def test_a_wrong_token_fails_alone_unless_sums_have_no_fixed_order(
    verify, tuned, sd_spec, monkeypatch, deterministic, order, status, answer
):
    run = BenchRunner.run

    def faulty(self, name, load):
        sample = run(self, name, load)
        first, *rest = sample.requests[0].token_ids
        wrong = replace(sample.requests[0], token_ids=(first ^ 1, *rest))
        return replace(sample, requests=(wrong,), **order) if name == "tuned" else sample

    monkeypatch.setattr(BenchRunner, "run", faulty)
    spec = replace(sd_spec, numerics=replace(sd_spec.numerics, deterministic=deterministic))
    *found, details = verify(tuned(spec=spec))
    assert found == [status, ["pass", answer, "pass"]]
    assert "Answer 1 of 3 leaves AR's at token 1" in details


def test_what_cannot_be_asked_is_skipped(verify, tuned):
    assert verify(tuned(evidence={}))[:2] == (0, ["pass", "pass", "skipped"])
    on_gpus = tuned(placement=Placement("gpu", 64, draft="shared"))
    assert verify(on_gpus)[:2] == (1, ["fail", "skipped", "skipped"])


def test_a_damaged_file_is_bad_input(cli, tuned):
    path = tuned()
    path.write_text(path.read_text()[:-40])
    result = cli("verify", f"config={path}")
    assert (result.status, result.out) == (2, "")
    assert "not valid JSON" in result.err


@pytest.mark.parametrize(
    ("speed", "per_round", "same_prompts", "expected"),
    [
        (91, 3, True, "pass"),
        (89, 3, True, "fail"),
        (70, 2, True, "fail"),
        (70, 2, False, "pass"),
        (110, 4, False, "fail"),
    ],
)
def test_the_tolerance(speed, per_round, same_prompts, expected):
    recorded = Speed(1, 6, Interval(100), 100, tokens_per_round=3)
    measured = Speed(1, 6, Interval(speed), speed, tokens_per_round=per_round)
    assert check_speed([measured], [recorded], 0.1, same_prompts)[0] == expected
