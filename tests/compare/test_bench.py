import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from ssd_runtime.placement import Placement
from ssd_runtime.policy import Policy, Strategy
from ssd_tune.compare import runner
from ssd_tune.compare.outside import as_sample
from ssd_tune.measure import engine_pool
from ssd_tune.measure.openai_client import RemoteMeasurement, RemoteReply


@pytest.fixture
def server(monkeypatch):
    """Streams five tokens to any request, and keeps those that are timed. `refuse` may give a status."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    peer = SimpleNamespace(asked=[], refuse=lambda body: None, usage=lambda body: {})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(json.dumps({"data": [{"id": "peer"}]}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if status := peer.refuse(body):
                return self.answer("not now", status)
            if body["max_tokens"] > 1:
                peer.asked.append(body)
            events = [{"choices": [{"delta": {"content": "x"}}]}] * 5
            usage = {"completion_tokens": 5} | peer.usage(body)
            events.append({"choices": [{"finish_reason": "stop"}], "usage": usage})
            self.answer("".join(f"data: {json.dumps(event)}\n\n" for event in events))

        def answer(self, text, status=200):
            self.send_response(403 if "urllib" in self.headers["User-Agent"] else status)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.02,)).start()
        peer.url = f"http://127.0.0.1:{httpd.server_port}"
        yield peer
        httpd.shutdown()


@pytest.fixture
def turns(monkeypatch):
    """Each run's contender, its prompts, and how many engines were loaded."""
    seen, run = [], runner.BenchRunner.run

    def spy(self, name, load):
        sample = run(self, name, load)
        seen.append((name, load.prompts, len(self._pool.loaded)))
        return sample

    monkeypatch.setattr(runner.BenchRunner, "run", spy)
    return seen


def own(prompts_file):
    return f"workload.path={prompts_file}", "workload.max_tokens=12", "requests=0"


def test_every_contender_runs_the_same_prompts_in_alternation(
    cli, tuned, sd_spec, prompts_file, server, turns
):
    ssd = replace(
        sd_spec, placement=Placement("cpu", 1, 1, "cpu", 1), policy=Policy.always(Strategy("ssd", 2))
    )
    sd = replace(sd_spec, policy=Policy.always(Strategy("sd", 5)))
    url, asked = server.url, server.asked
    words = *own(prompts_file), "workload.concurrency=[1,2]", f"against={url}", "json=true"
    result = cli("bench", tuned(baselines={"sd": sd, "ssd": ssd}), *words, "rounds=2")
    assert result.status == 0, result.err
    rows = {(row["name"], row["speed"]["concurrency"]): row for row in result.json["rows"]}
    names = ["tuned", "ar", "sd", "ssd"]
    assert list(rows) == [(name, level) for level in (1, 2) for name in (*names, "against")]
    assert [name for name, _, _ in turns[::2]] == names + names[::-1]
    assert len({str([prompts for name, prompts, _ in turns if name == each]) for each in names}) == 1
    assert max(engines for _, _, engines in turns) == 2
    assert "K=5" in rows["sd", 1]["setting"]
    assert rows["ar", 1]["speed"]["tokens_per_round"] == 1 < rows["tuned", 1]["speed"]["tokens_per_round"]
    assert [name for name in names if rows[name, 1]["speed"]["hit_rate"] is not None] == ["ssd"]
    speed, plain = (rows[name, 1]["speed"]["tokens_per_second"] for name in ("ssd", "ar"))
    assert speed["low"] < speed["value"] < speed["high"]
    assert rows["ssd", 1]["speedup"]["value"] == pytest.approx(speed["value"] / plain["value"])
    assert rows["ssd", 1]["tokens_per_second_per_device"] == speed["value"] / 2
    assert {row["shared_with"] for row in rows.values()} == {None}
    counted = rows["ar", 2]["speed"]
    assert (counted["requests"], counted["tokens"], counted["rounds"]) == (
        4,
        4 * 12,
        2 * 10,
    )  # one waits for a shared page
    assert rows["against", 1]["setting"] == f"peer at {url}/v1"
    assert [(each["max_tokens"], each["messages"][0]["content"][:8]) for each in asked] == [
        (12, "Question")
    ] * 6
    plain = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert all(plain.items() <= each.items() for each in asked)
    assert sorted((each.get("ignore_eos", False), each["seed"]) for each in asked) == [
        *((False, seed) for seed in range(2)),
        *((True, seed) for seed in range(4)),
    ]
    assert "At batch 2 the server wrote 20 tokens and the tuned config 48" in str(result.json["notes"])


def test_what_a_strict_server_refuses_is_named_and_we_stop_where_it_does(
    cli, tuned, prompts_file, server, monkeypatch
):
    loads, run = [], runner.BenchRunner.run
    monkeypatch.setattr(runner.BenchRunner, "run", lambda *given: loads.append(given[2]) or run(*given))
    server.refuse = lambda body: 400 if {"top_k", "ignore_eos"} & set(body) else None
    words = *own(prompts_file), "workload.concurrency=2", f"against={server.url}", "rounds=2", "json=true"
    notes = str(cli("bench", tuned(), *words).json["notes"])
    assert "refuses top_k, so" in notes and "refuses ignore_eos" in notes
    assert [each["min_p"] for each in server.asked] == [0] * 4
    assert {load.ignore_eos for load in loads} == {False}


@pytest.fixture
def long_prompts(tmp_path):
    path = tmp_path / "long.jsonl"
    path.write_text("".join(json.dumps({"prompt": f"{'x' * 2100} {n}?"}) + "\n" for n in range(12)))
    return path


@pytest.mark.parametrize("most_read", [2048, 1024])
def test_shortened_prompts_go_as_our_ids_and_a_server_that_cuts_them_is_named(
    cli, tuned, long_prompts, server, turns, most_read
):
    server.usage = lambda body: {"prompt_tokens": min(most_read, len(body.get("prompt", "")))}
    result = cli("bench", tuned(), *own(long_prompts), f"against={server.url}", "rounds=2", "json=true")
    ours = [list(prompts[0]) for name, prompts, _ in turns if name == "tuned"]
    assert [each["prompt"] for each in server.asked] == ours
    assert [len(ids) for ids in ours] == [2048 - 12] * 2
    notes = [note.partition(":")[0] for note in result.json["notes"] if "prompt tokens" in note]
    assert notes == ["The server read 2,048 prompt tokens where we read 4,072"] * (most_read == 1024)


def test_a_server_that_takes_no_ids_is_refused_before_any_load_if_it_needs_them(
    cli, tuned, long_prompts, prompts_file, server, turns
):
    server.refuse = lambda body: 400 if isinstance(body.get("prompt"), list) else None
    result = cli("bench", tuned(), *own(long_prompts), f"against={server.url}")
    assert (result.status, turns) == (2, [])
    assert "sent as token ids" in result.err and "HTTP 400" in result.err
    assert cli("bench", tuned(), *own(prompts_file), f"against={server.url}", "rounds=2").status == 0


@pytest.mark.parametrize(
    ("concurrency", "details", "noted"),
    [("[1,2]", None, True), ("[1,2]", {"cached_tokens": 0}, False), ("1", None, False)],
)
def test_a_prefix_cache_that_cannot_be_seen_is_named(
    cli, tuned, prompts_file, server, concurrency, details, noted
):
    server.usage = lambda body: {"prompt_tokens_details": details}
    words = *own(prompts_file), f"workload.concurrency={concurrency}", f"against={server.url}", "rounds=2"
    assert ("sent twice" in str(cli("bench", tuned(), *words, "json=true").json["notes"])) == noted


def test_a_rounded_target_is_named_beside_a_server(cli, tuned, sd_spec, prompts_file, server):
    rounded = replace(sd_spec.without_draft(), target=replace(sd_spec.target, quantize="int8"))
    words = *own(prompts_file), f"against={server.url}", "rounds=2", "json=true"
    result = cli("bench", tuned(spec=rounded), *words).json
    assert result["quantize"] == "int8" and "Our target is rounded to int8" in str(result["notes"])


def test_a_round_that_finds_the_server_busy_is_run_again(cli, tuned, prompts_file, server):
    statuses = [429, 503]
    server.refuse = lambda body: statuses.pop() if body["max_tokens"] > 1 and statuses else None
    words = tuned(), *own(prompts_file), f"against={server.url}", "rounds=2"
    assert "the server was busy: 2." in cli("bench", *words).out
    assert len(server.asked) == 2
    server.refuse = lambda body: 429 if body["max_tokens"] > 1 else None
    result = cli("bench", *words)
    assert result.status == 1 and "HTTP 429: not now" in result.err


def test_a_model_that_the_server_lacks_is_refused_before_any_load(cli, tuned, prompts_file, server, turns):
    server.refuse = lambda body: 404
    result = cli("bench", tuned(), *own(prompts_file), f"against={server.url}", "against_model=other")
    assert (result.status, turns) == (2, [])
    assert "HTTP 404" in result.err


def test_engines_that_do_not_fit_together_take_two_turns(
    cli, tuned, sd_spec, prompts_file, turns, monkeypatch
):
    monkeypatch.setattr(engine_pool, "usable", lambda free: 1)
    plain = replace(sd_spec.without_draft(), placement=Placement("cpu", 1, 2))
    too_wide = replace(sd_spec, placement=Placement("gpu", 64, draft="gpu"))
    result = cli("bench", tuned(baselines={"ar": plain, "ssd": too_wide}), *own(prompts_file), "rounds=4")
    assert [name for name, _, _ in turns] == ["tuned"] * 2 + ["ar"] * 4 + ["tuned"] * 2
    assert {engines for _, _, engines in turns} == {1}
    for text in (
        "4 runs",
        "sd = tuned",
        "sd is the tuned config itself, so its figures are shared",
        "Prompts",
        "Rounds",
        "2 cores",
        "Over AR",
        "two turns",
        "SSD was not measured",
        "needs 65 GPUs",
    ):
        assert text in result.out


def test_with_no_ar_no_row_has_a_gain_over_it(cli, tuned, sd_spec, prompts_file):
    too_wide = replace(sd_spec.without_draft(), placement=Placement("gpu", 64))
    result = cli("bench", tuned(baselines={"ar": too_wide}), *own(prompts_file), "rounds=2", "json=true")
    found = [(row["name"], row["speedup"], row["shared_with"]) for row in result.json["rows"]]
    assert found == [("tuned", None, None), ("sd", None, "tuned")]


def test_by_default_it_decodes_as_the_search_did(cli, tuned):
    result = cli("bench", tuned(), "json=true")
    assert (result.json["max_tokens"], result.json["rows"][0]["speed"]["samples"]) == (12, 6)
    assert "not the prompts that were tuned on (own.jsonl)" in result.err


@pytest.mark.parametrize(("pace", "count"), [("workload.rate=50", 24), ("workload.concurrency=2", 12)])
def test_everyone_serves_the_same_traffic_against_the_limits(cli, tuned, tmp_path, server, pace, count):
    rows = [{"prompt": f"{n} is a question", "max_tokens": 3 + n, "temperature": n / 10} for n in range(4)]
    (tmp_path / "log.json").write_text(json.dumps(rows))
    path = tuned(objective="goodput, p90 TTFT at most 1e+09 ms, p90 TPOT at most 1e-06 ms")
    words = f"workload.path={tmp_path / 'log.json'}", pace, f"against={server.url}", "rounds=2", "json=true"
    result = cli("bench", path, *words).json
    assert list(result["served"]) == ["tuned", "ar", "against"]
    for (load,) in result["served"].values():
        assert (load["measured"]["requests"], load["measured"]["goodput"]) == (count, 0)
        assert [each["clearly_over"] for each in load["latencies"]] == [False, True]
    is_open = "rate" in pace
    assert result["rows"][0]["speed"]["ttft"] == (
        None if is_open else result["served"]["tuned"][0]["measured"]["ttft"]
    )
    sent = [each for each in server.asked if "prompt" in each]
    assert {(each["max_tokens"], each["temperature"]) for each in sent} >= {(3, 0), (4, 0.1)}
    assert len({str(each["prompt"]) for each in sent}) == len(sent) >= count


def test_a_bad_url_is_refused_before_any_load(cli, tuned, prompts_file, turns):
    result = cli("bench", tuned(), *own(prompts_file), "against=ftp://127.0.0.1")
    assert (result.status, turns) == (2, [])


def test_a_servers_speed_counts_only_the_full_batch():
    replies = (
        RemoteReply(0, 1, 5, 41, 40, ""),
        RemoteReply(0, 3, 9, 31, 30, ""),
        RemoteReply(0, 4, 4, 9, 0, ""),
    )
    sample = as_sample(RemoteMeasurement(replies), 2)
    assert (sample.decode_tokens, sample.decode_seconds) == (20 + 10, 2)
    assert as_sample(RemoteMeasurement(replies[2:]), 1).tokens_per_second == 0
