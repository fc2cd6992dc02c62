"""Measuring a server from outside: ours, and scripted ones that answer badly."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ssd_runtime import EngineError, InputError, SamplingParams
from ssd_tune.compare.outside import key_for
from ssd_tune.measure.openai_client import RemoteMeasurement, RemoteReply, RemoteServer
from ssd_tune.measure.openai_connection import api_base

KEY = "sk-very-secret"
FINISH = {"choices": [{"text": "", "finish_reason": "length"}]}


@contextmanager
def scripted(status, body, **headers):
    """Gives every request the same answer. Yields the URL and the requests' (path, key)."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen.append((self.path, self.headers["Authorization"]))
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode())

        def do_POST(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def stream(*events):
    return ": comment\r\n\r\n" + "".join(f"data:{json.dumps(event)}\r\n\r\n" for event in events)


def piece(text):
    return {"choices": [{"text": text}]}


def test_counts_our_servers_tokens_exactly_though_chunks_hold_several(site, engine):
    messages = [{"role": "user", "content": "hi"}]
    server = RemoteServer(f"127.0.0.1:{site.port}")
    measured = server.measure(
        ["abc", [256, 5, 6], messages], max_tokens=40, temperature=1, seed=2, concurrency=2
    )
    want = engine.generate(
        ["abc", [256, 5, 6], *engine.chat_prompts(messages)],
        [SamplingParams(max_tokens=40, seed=seed) for seed in (2, 3, 4)],
    )
    assert server.model == "tiny"
    assert [(each.text, each.tokens) for each in measured.replies] == [
        (o.text, len(o.token_ids)) for o in want
    ]
    assert all(each.sent < each.first_token_time <= each.last_token_time for each in measured.replies)


def test_figures():
    measured = RemoteMeasurement(
        (RemoteReply(0, 1, 3, 11, 10, ""), RemoteReply(1, 4, 8, 21, 20, ""), RemoteReply(2, 4, 4, 8, 0, ""))
    )
    assert (measured.tokens, measured.seconds) == (40, 8)
    assert [(each.time_to_first_token, each.decode_seconds) for each in measured.replies] == [
        (1, 2),
        (3, 4),
        (2, 0),
    ]


def test_without_usage_tokens_are_counted_from_the_text_or_not_at_all():
    with scripted(200, stream(piece("a b c"), piece(" d e"), FINISH)) as (url, seen):
        counting = RemoteServer(url, model="m", api_key=KEY, count_tokens=lambda text: len(text.split()))
        (reply,) = counting.measure(["x"], max_tokens=5).replies
        assert (reply.tokens, reply.decode_tokens, seen) == (5, 2, [("/v1/completions", f"Bearer {KEY}")])
        with pytest.raises(EngineError, match="no usage"):
            RemoteServer(url, model="m").measure(["x"], max_tokens=5)


def test_an_answer_in_one_piece_has_no_decode_speed():
    with scripted(200, stream(piece("all at once"), FINISH | {"usage": {"completion_tokens": 9}})) as (
        url,
        _,
    ):
        measured = RemoteServer(url, model="m").measure(["x"], max_tokens=9)
    assert [(each.tokens, each.decode_tokens, each.decode_seconds) for each in measured.replies] == [
        (9, 0, 0)
    ]


@pytest.mark.parametrize(
    ("status", "body", "kind", "message"),
    [
        (401, f"bad key {KEY}", InputError, "refused the API key"),
        (403, f"error code: 1010 {KEY}", InputError, "HTTP 403: error code: 1010"),
        (
            500,
            json.dumps({"error": {"message": f"no luck with {KEY}\x1b"}}),
            EngineError,
            r"500: no luck with \[key\] $",
        ),
        (200, stream(piece("a"), {"error": {"message": "on fire"}}), EngineError, "on fire"),
        (200, stream(piece("a")), EngineError, "before the answer was finished"),
        (200, "data: <html>\n", EngineError, "OpenAI's format"),
        (200, stream([1]), EngineError, "OpenAI's format"),
    ],
)
def test_a_failure_is_one_message_without_the_key(status, body, kind, message):
    with scripted(status, body) as (url, _), pytest.raises(kind, match=message) as caught:
        RemoteServer(url, model="m", api_key=KEY).measure(["x"], max_tokens=2)
    assert KEY not in str(caught.value)


def test_the_key_does_not_follow_a_redirect():
    with (
        scripted(200, "{}") as (elsewhere, seen),
        scripted(302, "", Location=elsewhere) as (url, _),
        pytest.raises(InputError, match="302"),
    ):
        RemoteServer(url, api_key=KEY)
    assert not seen


def test_several_models_or_no_server():
    with (
        scripted(200, '{"data": [{"id": "a"}, {"id": "b"}]}') as (url, _),
        pytest.raises(InputError, match="a, b"),
    ):
        RemoteServer(url)
    with socket.socket() as silent:  # bound but not listening, so the port is ours and refuses
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="did not answer"):
            RemoteServer(f"127.0.0.1:{silent.getsockname()[1]}", timeout=5)


def test_urls():
    for url in ("host:1", "http://host:1/", "http://host:1/v1/", "http://host:1/v1/chat/completions"):
        assert api_base(url) == "http://host:1/v1"
    assert api_base("https://host/team/v2") == "https://host/team/v2"
    for url in ("", "ftp://host", "http://host:port", "http://me:hunter2@host", "http://host?key=hunter2"):
        with pytest.raises(InputError) as caught:
            api_base(url)
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "warning"),
    [
        ("https://peer.invalid/v1", "is sent to peer.invalid. "),
        ("peer.invalid:8000", "is sent to peer.invalid, unencrypted. "),
        ("localhost:8000", None),
        ("http://[::1]:8000", None),
    ],
)
def test_a_key_from_the_environment_leaves_the_machine_only_after_a_warning(
    url, warning, monkeypatch, caplog, tmp_path
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    (tmp_path / "key").write_text("chosen")
    assert (key_for(url, tmp_path / "key"), caplog.text) == ("chosen", "")
    assert key_for(url) == KEY
    assert warning in caplog.text if warning else not caplog.text
    assert KEY not in caplog.text
