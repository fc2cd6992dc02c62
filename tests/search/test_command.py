"""`ssd-tune search` from end to end, on tiny models. No test here judges a speed."""

import json
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from ssd_runtime import Engine, InputError, SamplingParams
from ssd_runtime.frozen import read_frozen
from ssd_tune.measure.interference import InterferenceMonitor
from ssd_tune.results.evidence import Evidence
from ssd_tune.results.search_record import read_record
from ssd_tune.search import search
from support.families import family_checkpoint

SECRET = "the merger closes on Friday"


@pytest.fixture(scope="module")
def words(tiny_target, tiny_draft, tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    (folder / "prompts.txt").write_text("".join(f"Note {n}: {SECRET}\n" for n in range(12)))
    return [
        *(
            f"model.target={tiny_target}",
            f"model.draft={tiny_draft}",
            f"workload.path={folder / 'prompts.txt'}",
        ),
        *("workload.max_tokens=16", "max_batch=2", f"cache_dir={folder / 'cache'}", "trial_timeout=120"),
    ]


@pytest.fixture(scope="module", autouse=True)
def _an_idle_machine(budget_counts_jobs):
    """Other tests may be running, which a search would rightly call a disturbance."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterferenceMonitor, "disturbance", lambda monitor: None)
        yield


@pytest.fixture(scope="module")
def searched(cli, words, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    result = cli("search", *words, "workload.concurrency=[1,2]", "budget=250s", f"out={out}")
    assert result.status == 0, result.err
    return result, out


def test_the_table_and_the_files(searched):
    result, out = searched
    record = read_record(out)
    for text in (
        "AR",
        "Best SD",
        "per device",
        "Concurrency 2",
        record.evidence.verdict,
    ):
        assert text in result.out
    assert ("not measured" in result.out) == (record.vllm_flags is not None)
    assert record.evidence.confirmed and {each.outputs for each in record.evidence.contenders} == {"equal"}
    assert all(each.speedup.value >= 1 for each in record.evidence.contender("winner").results)
    assert record.trace.tokens and record.surface and record.timeline.spans
    assert {trial.concurrency for trial in record.trials} == {1, 2}
    files = [path for path in out.rglob("*") if path.is_file()]
    assert {"tuned.json", "report.html", "report.json", "study.log"} <= {path.name for path in files}
    assert not any(SECRET.encode() in path.read_bytes() for path in files)


def test_the_frozen_file_is_the_winner_and_decodes_ars_text(searched, tiny_target):
    _, out = searched
    winner, config = read_record(out).evidence.contender("winner"), read_frozen(out / "tuned.json")
    params = SamplingParams(max_tokens=24, temperature=0)
    with (
        Engine.from_config(out / "tuned.json") as tuned,
        Engine.from_models(tiny_target, tiles=config.tiles) as plain,
    ):
        assert (tuned.spec.policy, tuned.spec.placement) == (winner.policy, winner.placement)
        assert tuned.generate("Hello", params)[0].token_ids == plain.generate("Hello", params)[0].token_ids
    assert config.baselines["sd"].policy == read_record(out).evidence.contender("sd").policy.entries


def test_retuning_starts_from_the_old_file_and_unmet_limits_exit_1_and_keep_it(
    searched, cli, words, tmp_path
):
    old = (searched[1] / "tuned.json").read_bytes()
    (tmp_path / "tuned.json").write_bytes(old)
    limits = "objective=goodput", "objective.ttft_ms=0.0001", "space.mode=sd", "json=true"
    result = cli(
        "search", *words[2:], f"from={tmp_path / 'tuned.json'}", *limits, "budget=100s", f"out={tmp_path}"
    )
    assert result.status == 1 and result.json["evidence"]["verdict"].startswith("Nothing meets the limits")
    assert (tmp_path / "tuned.json").read_bytes() == old
    assert result.json["config_path"] == str(tmp_path / "nearest" / "tuned.json")
    hinted = read_record(searched[1]).evidence.contender("sd").policy.at(1)
    assert hinted in [trial.strategy for trial in read_record(tmp_path / "nearest").trials]


def test_random_weights_time_the_steps_and_cannot_be_served(words, tmp_path):
    lines = []
    record = search(
        [
            *words,
            "model.weights=random",
            "space.mode=sd",
            "space.draft_placement=shared",
            "space.tiles=default",
        ],
        space="quick",
        budget=60,
        out=tmp_path,
        progress=lambda text, share: lines.append(text),
    )
    assert "acceptance is assumed" in record.evidence.verdict and record.trace is None
    assert any("best" in line and "tok/s" in line for line in lines)
    assert read_frozen(record.config_path).models.random and not record.evidence.confirmed
    assert "model.weights=random" in record.command and "budget=60" in record.command


def test_a_rounded_target_drafts_for_itself_and_the_file_decodes_its_text(cli, words, tiny_target, tmp_path):
    models = "model.quantize=int8", "model.draft=self"
    space = "space.mode=sd", "space.proposer=model", "space.draft_placement=shared", "space.tiles=default"
    record = search([words[0], *words[2:], *models, *space], space="quick", budget=60, out=tmp_path)
    sd, config = record.evidence.contender("sd"), read_frozen(record.config_path)
    assert (sd.draft, sd.outputs, record.vllm_flags) == ("self (int4)", "equal", None)
    assert "rounded to int8" in record.evidence.verdict
    page, weights = (tmp_path / "report.html").read_text(), read_record(tmp_path).evidence.weights
    assert "self (int4)" in page and weights == Evidence.from_json(config.evidence).weights
    assert weights.quality.prompts == 3 and 0 < weights.quality.kl.value < 0.01
    for text in (page, " ".join(cli("report", tmp_path).out.split())):
        assert f"{weights.bits:.2f} bits a weight" in text and "nats a token" in text and "Top-1" in text
    assert (config.models.target.quantize, config.baselines["sd"].draft.quantize) == ("int8", "int4")
    params = SamplingParams(max_tokens=24, temperature=0)
    with (
        Engine.from_config(record.config_path) as tuned,
        Engine.from_models(tiny_target, quantize="int8") as plain,
    ):
        assert tuned.generate("Hello", params)[0].token_ids == plain.generate("Hello", params)[0].token_ids


def results(out):
    journal = out / "study.log"
    return journal.read_text().count('"observation"') if journal.exists() else 0


def interrupt(words, out, number, trials):
    """Signals a search once its journal holds this many trials, and waits for its workers to go.

    Its workers get SIGTERM all along, as from a scheduler that reaches them first.
    """
    space = "space=quick", "space.draft_placement=shared", "space.tiles=default"
    command = [
        sys.executable,
        "-m",
        "ssd_tune",
        "search",
        *words,
        *space,
        "budget=1h",
        f"out={out}",
        "json=true",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            while results(out) < trials:
                assert process.poll() is None
                for worker in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        worker.terminate()
                time.sleep(0.02)
            workers = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(number)
            printed = process.communicate(timeout=120)[0]
        finally:
            process.kill()
    deadline = time.monotonic() + 60
    while any(each.is_running() and each.status() != "zombie" for each in workers):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return process.returncode, printed


def test_kill_9_then_the_same_command_resumes_and_sigterm_freezes_the_best_so_far(words, tmp_path, caplog):
    assert interrupt(words, tmp_path, signal.SIGKILL, trials=3) == (-9, "")
    assert not (tmp_path / "tuned.json").exists()
    before = results(tmp_path)
    status, printed = interrupt(words, tmp_path, signal.SIGTERM, trials=before + 1)
    record = json.loads(printed)
    assert status == 130 and record["interrupted"] and len(record["trials"]) > before >= 3
    assert "died of" not in (tmp_path / "study.log").read_text()
    with Engine.from_config(tmp_path / "tuned.json"):
        assert "unconfirmed" in caplog.text.lower() or "not confirmed" in caplog.text.lower()


@pytest.mark.parametrize(
    ("text", "message"), [("{", "not valid JSON"), ('{"format": 99}', "Upgrade"), ("[]", "no search record")]
)
def test_a_damaged_record_is_bad_input(tmp_path, text, message):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_record(tmp_path)


@pytest.fixture(scope="module")
def alone(cli, tiny_target, tmp_path_factory):
    """A search with no draft, on rows with a tool or a schema, whose tokens are nearly all forced."""
    tools = [{"type": "function", "function": {"name": "tell", "description": SECRET}}]
    more = [{"structured_outputs": {"json": {"enum": [SECRET, SECRET.upper()]}}}] * 7
    more.append({"tools": tools, "tool_choice": "required"})
    rows, out = tmp_path_factory.mktemp("rows") / "rows.json", tmp_path_factory.mktemp("alone")
    rows.write_text(json.dumps([{"prompt": f"Note {n}", **each} for n, each in enumerate(more)]))
    model = f"model.target={tiny_target}", "model.draft=none", "max_batch=2", "trial_timeout=120"
    settings = *model, f"workload.path={rows}", "workload.max_tokens=16", "space=quick", "space.tiles=default"
    result = cli("search", *settings, "budget=40s", f"out={out}", f"cache_dir={out / 'cache'}")
    assert result.status == 0, result.err
    return result, out


def test_tools_and_schemas_are_tuned_on_and_stored_nowhere(alone):
    result, out = alone
    counts = "Prompts with tools: 1 of 8. With a grammar: 8."
    assert counts in " ".join(result.err.split()) and counts in (out / "report.html").read_text()
    assert read_record(out).evidence.contender("sd").results[0].speed.tokens_per_round > 2
    assert not any(SECRET.encode() in path.read_bytes() for path in out.rglob("*") if path.is_file())


def test_a_target_alone_searches_lookup_against_ar_and_freezes_no_draft(cli, alone):
    _, out = alone
    record, config = read_record(out), read_frozen(out / "tuned.json")
    lookup = record.evidence.contender("sd")
    assert (lookup.policy.at(1).proposer, lookup.outputs, lookup.results[0].speed.basis) == (
        "lookup",
        "equal",
        "replay",
    )
    assert record.drafts == () and "there is no draft" in record.evidence.verdict
    assert config.models.draft is config.baselines["sd"].draft is config.tuned_range.acceptance is None
    raced = cli("race", out / "tuned.json", "prompt=hi", "max_tokens=8", "json=true").json
    assert [lap["setting"] for lap in raced["laps"]] == ["AR", lookup.label] and raced["same_tokens"]


def test_a_trace_is_tuned_for_at_its_own_times_and_verify_serves_it_again(cli, words, tmp_path):
    rows = "".join(f"{n / 20},{20 + 7 * n},{4 + n % 5}\n" for n in range(12))
    (tmp_path / "trace.csv").write_text(f"Timestamp,Request tokens,Response tokens\n{rows}")
    path, limits = f"workload.path={tmp_path / 'trace.csv'}", ("objective=goodput", "objective.ttft_ms=60000")
    space = (
        "space=quick",
        "space.draft_placement=shared",
        "space.tiles=default",
        "space.prefill_chunk=[16,32]",
    )
    settings = *words[:2], *words[4:], path, "workload.rate=trace", *limits, *space
    result = cli("search", *settings, "budget=40s", f"out={tmp_path}")
    assert result.status == 0, result.err
    winner, capacity = (
        read_record(tmp_path).evidence.contender("winner"),
        read_frozen(tmp_path / "tuned.json").capacity,
    )
    (load,) = winner.loads
    assert load.simulated.requests == 12 and load.measured.requests and winner.meets_limits
    assert (capacity.max_batch, capacity.prefill_chunk) == (winner.max_batch, winner.prefill_chunk)
    assert capacity.prefill_chunk in (16, 32)
    for text in (" ".join(result.out.split()), (tmp_path / "report.html").read_text()):
        assert "filled from real ones" in text and "12 simulated requests and " in text and "Goodput" in text
    assert "TTFT against the rate of requests" in text
    checks = cli("verify", tmp_path / "tuned.json", path, "rounds=2", "budget=0", "json=true").json["checks"]
    assert checks[-1]["status"] == "pass" and checks[-1]["detail"].startswith("At the log's times: p99 TTFT")


def test_a_search_of_a_mixture_of_experts_says_what_its_rows_cost(alone, words, tmp_path):
    models = [f"model.target={family_checkpoint(tmp_path / 'model', 'mixtral')}", "model.draft=self"]
    narrow = ["space=quick", "space.draft_placement=shared", "space.int8_draft=true"]
    record = search([*models, *words[2:], *narrow, "budget=60s", f"out={tmp_path / 'run'}"])
    assert record.evidence.contender("sd").outputs == "equal"
    assert "more of the target's experts" in record.evidence.verdict
    assert "experts" not in read_record(alone[1]).evidence.verdict
