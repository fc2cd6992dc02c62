"""`model.acceptance` through the commands, on tiny dimensions. No test here judges a speed."""

import json

import pytest

from ssd_runtime import Engine, InputError
from ssd_runtime.frozen import read_frozen
from ssd_tune.measure.interference import InterferenceMonitor
from ssd_tune.results.search_record import read_record
from ssd_tune.search.passes.plan import plan
from ssd_tune.search.passes.probe import probe
from ssd_tune.search.settings import SearchSettings
from ssd_tune.settings import load_settings
from support.sketches import TINY_CONFIG

RATES = "70% of judged tokens are accepted, and with a fan-out budget of B, SSD's cache hits at 1 - 0.9"


def states_the_rates(text):
    return RATES in " ".join(text.replace("&#39;", "'").split())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    preset = {"target": "no/target", "draft": "no/draft", "weights": "random", "acceptance": 0.7}
    preset["dimensions"] = dict.fromkeys(("no/target", "no/draft"), TINY_CONFIG)
    path = tmp_path_factory.mktemp("imposed") / "model.yaml"
    path.write_text(json.dumps(preset))
    return f"model={path}"


@pytest.fixture(scope="module")
def searched(cli, model, tmp_path_factory, budget_counts_jobs):
    out = tmp_path_factory.mktemp("run")
    space = "space.tiles=default", "space.draft_placement=cpu", "space.int8_draft=false"
    sizes = "workload.max_tokens=160", "max_batch=1", "max_context=256", "space.draft_length=[2,3]"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterferenceMonitor, "disturbance", lambda monitor: None)
        result = cli("search", model, *space, *sizes, "budget=120s", f"out={out}", "trial_timeout=120")
    assert result.status == 0, result.err
    return result, out


def test_a_search_times_every_mode_at_the_rates_and_says_so(searched):
    result, out = searched
    record = read_record(out)
    evidence, ssd = record.evidence, record.evidence.contender("ssd")
    assert evidence.confirmed and record.acceptance == 0.7
    assert evidence.contender("winner").results[0].wall_clock.requests
    for each in (evidence.contender("sd"), ssd):
        assert each.results[0].speed.acceptance == pytest.approx(0.7, abs=0.03)
        assert (each.outputs, each.results[0].speed.basis) == ("not_compared", "replay")
    stated = 1 - 0.9 * ssd.policy.at(1).branches ** -0.7
    assert ssd.results[0].speed.hit_rate == pytest.approx(stated, abs=0.04)
    assert {trial.strategy.fallback for trial in record.trials} == {"draft"}
    assert "not compared with AR's" in " ".join(result.out.split())
    files = [(out / name).read_text() for name in ("report.html", "report.json", "tuned.json")]
    assert all(map(states_the_rates, [result.out, *files]))


def test_replay_gives_each_trials_own_rounds_and_hits(searched):
    entries = map(json.loads, (searched[1] / "study.log").read_text().splitlines())
    stored = [{**each.get("user_attr", {}), **each.get("user_attrs", {})} for each in entries]
    errors = [each["observation"]["replay_error"] for each in stored if "observation" in each]
    assert set(errors) - {None} == {0}


def test_the_file_keeps_the_rate_and_is_not_served(searched, cli):
    file = searched[1] / "tuned.json"
    assert read_frozen(file).spec.target.acceptance == 0.7
    with pytest.raises(InputError, match="must not be served"):
        Engine.from_config(file)
    refused = cli("serve", f"config={file}", "port=0")
    assert refused.status == 2 and "must not be served" in " ".join(refused.err.split())


def test_bench_and_verify_run_at_the_rate_and_claim_no_equal_tokens(searched, cli):
    config = f"config={searched[1] / 'tuned.json'}"
    bench = cli("bench", config, "rounds=4", "json=true").json
    assert states_the_rates(" ".join(bench["notes"]))
    assert all(
        0.5 < row["speed"]["acceptance"] < 0.9 for row in bench["rows"] if row["name"] in ("sd", "ssd")
    )
    _, tokens, _ = cli("verify", config, "rounds=1", "budget=1s", "json=true").json["checks"]
    assert tokens["status"] == "skipped" and states_the_rates(tokens["detail"])


def test_race_compares_no_answers(searched, cli):
    race = cli("race", f"config={searched[1] / 'tuned.json'}", "prompt=Hello", "max_tokens=32", "json=true")
    assert (race.json["same_tokens"], race.json["acceptance"]) == (None, 0.7)
    assert [lap["rounds"] < 31 for lap in race.json["laps"]] == [False, True, True]


def test_each_rate_has_its_own_studies(model):
    def key(rate):
        return plan(probe(load_settings(SearchSettings, [model, f"model.acceptance={rate}"]))).study_key

    assert len({json.dumps(key(rate)) for rate in ("null", 0, 0.7, 0.8)}) == 4


def test_plan_takes_the_rate(cli):
    words = "plan", "model=llama3-70b", "hardware=8xh100", "json=true"
    imposed = cli(*words, "model.weights=random", "model.acceptance=0.7").json
    assert imposed["options"] == cli(*words, "acceptance=0.7").json["options"]
    assert states_the_rates(" ".join(imposed["assumptions"]))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["search", "model.acceptance=0.8"], "model.weights=random"),
        (["search", "model.weights=random", "model.acceptance=80"], "at least 0 and at most 1"),
        (["plan", "model.weights=random", "model.acceptance=0.8", "acceptance=0.6"], "Give one of them"),
    ],
)
def test_bad_input(cli, words, message):
    result = cli(*words, "model=smollm2")
    assert result.status == 2 and message in " ".join(result.err.split())
