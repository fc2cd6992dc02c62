"""Measures what one client's heavy requests cost the others. Exits 1 if /health ever waits over 250 ms.

Each case gets a new server on a tiny random model, so the figures are the server's own work.
"""

import argparse
import json
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import IncompleteRead
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.serving.server import RunningServer, running_server
from ssd_runtime.frozen import freeze, write_frozen
from ssd_runtime.hardware.defaults import default_spec
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import ModelSource
from tests.support.checkpoints import make_checkpoint

_HEALTH_TARGET = 0.25
_PROBE_PAUSE = 0.02
_SMALL = b'{"prompt": "hi", "max_tokens": 1}'
_FEW_UNREAD = f"max_unread_bytes={32 * 2**20}"
_HI = {"role": "user", "content": "hi"}
_LOGPROBS = {"messages": [_HI], "n": 32, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}


@dataclass(frozen=True)
class Case:
    what: str
    clients: int
    body: dict[str, Any]
    reads_late: bool = False
    """Whether the clients start to read only once the engine is idle."""
    settings: tuple[str, ...] = ()


def _cases() -> dict[str, Case]:
    prose = {"role": "assistant", "content": "The quick brown fox jumps over the lazy dog. " * 91_000}
    ids, echo = [[200] * 4000] * 127, {"echo": True, "max_tokens": 1}
    streamed = _LOGPROBS | {"max_tokens": 200, "stream": True}
    return {
        "assistant": Case("A 4 MB assistant message", 8, {"messages": [_HI, prose, _HI]}),
        "prompts": Case("A million prompts", 4, {"prompt": [[1]] * 1_000_001}),
        "messages": Case("125,000 messages", 2, {"messages": [{"role": "user", "content": ""}] * 125_000}),
        "allowed": Case("19,000 messages", 8, {"messages": [_HI] * 19_000}),
        "ids": Case("Two million token ids", 8, {"prompt": [1] * 2_000_000}),
        "echo": Case("`echo` of 128 × 4,000 ids, one of them invalid", 2, echo | {"prompt": [*ids, [60000]]}),
        "echoed": Case("`echo` of 127 × 4,000 valid ids", 2, echo | {"prompt": ids}),
        "unread": Case("A stream of 32 × 200 × 21 logprobs, read late", 3, streamed, reads_late=True),
        "dropped": Case("The same, with `max_unread_bytes` at 32 MiB", 7, streamed, True, (_FEW_UNREAD,)),
        "whole": Case("A whole answer of 32 × 200 × 21 logprobs", 1, _LOGPROBS | {"max_tokens": 200}),
        "largest": Case("The same, of 128 × 740 × 21", 1, _LOGPROBS | {"n": 128, "max_tokens": 740}),
        "digits": Case("An `n` of 4,300 digits", 1, {"prompt": ["a"] * 11, "n": 10**4300 - 1}),
    }


def _send(server: RunningServer, path: str, data: bytes | None = None, reads_late: bool = False) -> str:
    with closing(server.connect()) as connection:
        connection.request("GET" if data is None else "POST", path, data)
        response = connection.getresponse()
        while reads_late:
            reads_late = server.metrics()["ssd_requests_running"] > 1  # one may be the small request
            time.sleep(3)
        try:
            while response.read(2**16):
                pass
        except (IncompleteRead, ConnectionError):
            return "disconnected"
        return str(response.status)


def _longest(action: Callable[[], object], done: threading.Event) -> float:
    longest = 0.0
    while not longest or not done.wait(_PROBE_PAUSE):
        start = time.perf_counter()
        action()
        longest = max(longest, time.perf_counter() - start)
    return longest


def _measure(config: Path, case: Case) -> bool:
    """Prints a case's row, and returns whether /health met its target."""
    path = "/v1/chat/completions" if "messages" in case.body else "/v1/completions"
    data, done = json.dumps(case.body, separators=(",", ":")).encode(), threading.Event()
    with running_server(config, *case.settings) as server, ThreadPoolExecutor(case.clients + 3) as pool:
        _send(server, "/v1/completions", _SMALL)
        memory = [server.memory()]
        health = pool.submit(_longest, lambda: _send(server, "/health"), done)
        small = pool.submit(_longest, lambda: _send(server, "/v1/completions", _SMALL), done)
        pool.submit(_longest, lambda: memory.append(server.memory()), done)
        try:
            clients = [pool.submit(_send, server, path, data, case.reads_late) for _ in range(case.clients)]
            statuses = Counter(client.result() for client in clients)
        finally:
            done.set()
    answers = ", ".join(f"{count} × {status}" for status, count in sorted(statuses.items()))
    waits = f"{1000 * health.result():,.0f} ms | {1000 * small.result():,.0f} ms"
    print(
        f"| {case.what} | {answers} | {waits} | +{(max(memory) - memory[0]) / 2**20:,.0f} MiB |", flush=True
    )
    return health.result() <= _HEALTH_TARGET


def main() -> int:
    cases = _cases()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.isolation", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases, help="the cases to run")
    names = parser.parse_args().only
    with TemporaryDirectory() as scratch:
        model = ModelSource(make_checkpoint(Path(scratch, "model"), max_position_embeddings=4096))
        # The batch has room for every case's completions and the small request, so that none queues.
        spec = default_spec(model, None, Policy.always(Strategy("ar")), max_batch=256, max_context=4096)
        config = Path(scratch, "tuned.json")
        write_frozen(freeze(spec), config)
        print("| Each client sends | Answers | `/health` | A 1-token request | Peak memory |")
        print("|---|---|---|---|---|")
        met = [_measure(config, cases[name]) for name in names]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
