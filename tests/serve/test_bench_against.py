"""`bench against=` as a command: against our own server, and a remote one that is only a mock."""

import json
import sys
from urllib.error import URLError
from urllib.request import OpenerDirector

import pytest


@pytest.mark.parametrize(("start", "cached"), [("{n}", False), ("", True)])
def test_a_servers_ttft_covers_every_request_and_a_warm_cache_is_named(
    cli, config, site, tmp_path, start, cached
):
    prompts = tmp_path / "prompts.jsonl"
    rows = ({"prompt": f"{start.format(n=n)}{'~' * 100} {n}"} for n in range(12))
    prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))
    site.ask("/v1/completions", {"prompt": "~" * 100, "max_tokens": 1})
    words = (
        f"workload.path={prompts}",
        "workload.chat=false",
        "workload.max_tokens=4",
        "rounds=2",
        "requests=0",
    )
    result = cli("bench", config, *words, f"against={site.url}", "json=true").json
    assert result["rows"][-1]["speed"]["ttft"]["p50"] > 0
    assert ("prefix cache held part of 2 of 2 prompts" in str(result["notes"])) == cached
    assert "prompt tokens" not in str(result["notes"])


@pytest.mark.parametrize("words", [(), ("against_model=named",)])
def test_the_warning_about_the_key_is_shown_before_the_first_request(cli, config, monkeypatch, words):
    def unreachable(self, request, timeout):
        print("SENT", request.get_header("Authorization"), file=sys.stderr)
        raise URLError("a mock")

    monkeypatch.setattr(OpenerDirector, "open", unreachable)
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    before, _, after = cli("bench", config, "against=http://peer.invalid", *words).err.partition("SENT")
    assert "OPENAI_API_KEY is sent to peer.invalid, unencrypted" in " ".join(before.split())
    assert after.startswith(" Bearer made-up")
