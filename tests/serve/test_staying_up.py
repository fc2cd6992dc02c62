"""Clients that leave, workers that die, and what health and metrics say about them."""

import json
import math
import os
import shutil
import signal
import threading

import openai
import pytest
from safetensors.torch import load_file, save_file

from ssd_runtime import Engine, SamplingParams
from ssd_runtime.loop.drift import WINDOW
from ssd_runtime.placement import Placement
from support.serving import PATIENCE, also_serving, assert_cancelled, held, serving, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
LONG = {"model": "tiny", "prompt": "Go", "max_tokens": 200, "seed": 4, "extra_body": {"ignore_eos": True}}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_away_frees_its_slots_and_pages(site, engine, stream):
    body = {"prompt": "x", "max_tokens": 200, "ignore_eos": True, "stream": stream, "n": 6}  # two must wait
    with held(engine) as hold:
        connection = site.connect()
        connection.request("POST", "/v1/completions", json.dumps(body))
        assert hold.reached.wait(PATIENCE)
        connection.close()
        assert_cancelled(engine, hold, requests=6)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_draft_lost_in_mid_stream_changes_no_token(site, client, engine, blow):
    wait_until(lambda: site.ask("/health")[1]["status"] == "ok")
    want = client.completions.create(**LONG, logprobs=0).choices[0]
    pid, restarts = engine.draft_pid, engine.status().draft_restarts
    with held(engine, after=4) as hold:
        stream = client.completions.create(**LONG, logprobs=0, stream=True)
        chunks = [next(stream)]
        assert hold.reached.wait(PATIENCE)
        os.kill(pid, blow)
    chunks += stream
    assert [token for chunk in chunks for token in chunk.choices[0].logprobs.tokens] == want.logprobs.tokens
    assert "".join(chunk.choices[0].text for chunk in chunks) == want.text
    for probe in ("/health", "/ready"):
        status, health = site.ask(probe)
        assert (status, health["draft_restarts"]) == (200, restarts + 1)
        assert health["status"] == {"restarting": "degraded", "ready": "ok"}[health["draft"]]
    accepted = wait_until(lambda: (now := site.metrics())["ssd_draft_up"] and now)["ssd_accepted_total"]
    assert client.completions.create(**LONG).choices[0].text == want.text
    assert site.metrics()["ssd_accepted_total"] > accepted


def test_a_lost_rank_ends_the_stream_with_an_error_and_fails_health(tiny_target):
    engine = Engine.from_models(tiny_target, placement=Placement(ranks=2), max_batch=1, max_context=256)
    with serving(lambda: engine) as site, site.client() as client:
        wait_until(lambda: site.ask("/ready")[0] == 200)
        pid = engine.rank_pids[-1]
        with held(engine, after=2) as hold:
            stream = client.completions.create(**LONG, stream=True)
            assert hold.reached.wait(PATIENCE)
            os.kill(pid, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="rank"):
            list(stream)
        assert [site.ask(probe)[0] for probe in ("/health", "/ready")] == [503, 503]
        assert site.metrics()["ssd_up"] == 0
        assert site.ask("/v1/completions", {"prompt": "x"})[0] == 503


def test_nan_logits_fail_their_request_and_no_other(engine, tiny_target, tmp_path):
    asked = {"prompt": "Go", "max_tokens": 20, "temperature": 0, "ignore_eos": True}
    (want,) = engine.generate(["Go"], SamplingParams(max_tokens=20, temperature=0, ignore_eos=True))
    poison = min(set(range(256)) - {*want.prompt_token_ids, *want.token_ids})
    weights = shutil.copytree(tiny_target, tmp_path / "model") / "model.safetensors"
    tensors = load_file(weights)
    tensors["model.embed_tokens.weight"][poison] = math.nan
    save_file(tensors, weights)
    with (
        Engine.from_models(weights.parent, max_batch=4, max_context=256) as damaged,
        also_serving(damaged) as site,
        site.client() as client,
    ):
        with client.completions.create(model="tiny", prompt="Go", stream=True, extra_body=asked) as neighbour:
            status, answer = site.ask("/v1/completions", {"prompt": [want.prompt_token_ids, [poison]]})
            with pytest.raises(openai.APIError, match="NaN"):
                list(client.completions.create(model="tiny", prompt=[poison], stream=True))
            assert "".join(chunk.choices[0].text for chunk in neighbour) == want.text
        assert (status, answer["error"]["code"]) == (500, "nonfinite_logits")
        assert site.ask("/health")[1]["status"] == "ok"
        assert site.ask("/v1/completions", asked)[1]["choices"][0]["text"] == want.text


def test_the_first_token_of_a_client_that_leaves_is_timed(engine):
    with also_serving(engine) as site, site.client() as client, held(engine) as hold:
        with client.completions.create(**LONG, stream=True) as stream:
            next(stream)
        assert_cancelled(engine, hold)
        metrics = site.metrics()
    assert metrics["ssd_time_to_first_token_seconds_count"] == 1
    assert metrics["ssd_request_latency_seconds_count"] == 0


def test_series_exist_before_any_request(engine):
    with also_serving(engine) as site:
        metrics = site.metrics()
    assert [metrics[f"ssd_http_responses_total {status}"] for status in (200, 400, 429, 500, 503)] == [0] * 5
    released_edges = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
    for name in ("time_to_first_token", "time_per_output_token", "request_latency"):
        for edge in (*released_edges, 0.015, 0.3, 3.0):
            assert metrics[f"ssd_{name}_seconds_bucket {edge}"] == 0


def test_metrics_count_what_the_library_counts(site, client, engine):
    wait_until(lambda: engine.status().draft == "ready")
    engine.clear_prefix_cache()
    (want,) = engine.generate(["Go"], SamplingParams(max_tokens=200, seed=4, ignore_eos=True))
    client.models.list()
    before = site.metrics()
    client.completions.create(**LONG)
    after = wait_until(
        lambda: (
            (now := site.metrics())["ssd_http_responses_total 200"] > before["ssd_http_responses_total 200"]
            and now
        )
    )
    gained = {name.removeprefix("ssd_"): after[name] - before.get(name, 0) for name in after}
    assert (gained["prompt_tokens_total"], gained["generated_tokens_total"]) == (3, 200)
    for name in ("rounds", "drafted", "accepted", "cache_lookups", "cache_hits"):
        assert gained[f"{name}_total"] == getattr(want.stats, name) > 0
    for name in ("time_to_first_token", "time_per_output_token", "request_latency"):
        assert gained[f"{name}_seconds_count"] == 1 and gained[f"{name}_seconds_sum"] > 0
    assert after["ssd_acceptance_rate"] == after["ssd_accepted_total"] / after["ssd_drafted_total"]
    assert after["ssd_hit_rate"] == after["ssd_cache_hits_total"] / after["ssd_cache_lookups_total"]
    assert after["ssd_kv_free_pages"] == after["ssd_kv_pages"]
    assert any(name.startswith(f"ssd_config_info {engine.digest} ") for name in after)


def test_the_queue_shows_in_metrics(site, engine):
    with held(engine, after=30) as hold:
        ticket = engine.submit(["x"] * 7, SamplingParams(max_tokens=200, ignore_eos=True), lambda *_: None)
        assert hold.reached.wait(PATIENCE)
        metrics = site.metrics()
        ticket.cancel()
        assert_cancelled(engine, hold, requests=7)
    assert (metrics["ssd_requests_running"], metrics["ssd_requests_waiting"]) == (4, 3)
    assert metrics["ssd_kv_free_pages"] < metrics["ssd_kv_pages"]


def test_drift_shows_in_metrics_and_health(site, client, engine):
    wait_until(lambda: engine.status().draft == "ready")
    start = engine.status().steps
    while not site.metrics()["ssd_drift"]:
        assert engine.status().steps < start + 3 * WINDOW
        client.completions.create(**LONG)
    assert "tuned" in site.ask("/health")[1]["drift"]


def test_from_loading_to_a_drain_that_times_out(config):
    engine, may_load = Engine.from_config(config, mode="ar"), threading.Event()
    with serving(lambda: may_load.wait(PATIENCE) and engine, drain_timeout=0) as site:
        try:
            assert site.ask("/health") == (200, {"status": "loading"})
            assert site.ask("/ready")[0] == site.ask("/v1/completions", {"prompt": "x"})[0] == 503
            assert site.metrics()["ssd_up"] == 0
        finally:
            may_load.set()
        wait_until(lambda: site.ask("/ready")[0] == 200)
        assert site.metrics()["ssd_drift"] == site.metrics()["ssd_draft_up"] == 0
        with site.client() as client:
            with held(engine):
                stream = client.completions.create(**LONG, stream=True)
                next(stream)
                site.server.handle_exit(signal.SIGTERM, None)
                wait_until(lambda: engine.status().failure)
            with pytest.raises(openai.APIError, match="closed"):
                list(stream)
