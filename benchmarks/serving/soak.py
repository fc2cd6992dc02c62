"""Many mixed requests from many clients, some of whom leave. Every answer is checked against AR's."""

import json
import random
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from http.client import HTTPException
from pathlib import Path
from typing import Any

from benchmarks.findings import Finding
from benchmarks.serving.server import RunningServer, running_server
from ssd_runtime import Engine, SamplingParams
from ssd_runtime.frozen import freeze, write_frozen
from ssd_runtime.hardware.defaults import default_spec
from ssd_runtime.policy import Policy, PolicyEntry, Strategy
from ssd_runtime.spec import ModelSource
from ssd_tune.workloads import Workload

_DISTINCT = 48
_MOST_GROWTH = 0.02
_SETTLE_SECONDS = 30


@dataclass(frozen=True)
class Case:
    body: dict[str, Any]
    answer: tuple[str, int, str]
    """Text, tokens and finish reason."""


def write_small_config(model: ModelSource, path: Path) -> None:
    """Freezes a config in which the model drafts for itself in int8.

    The mode changes with the batch, and the pool is so small that cached prefixes are evicted.
    """
    strategies = {1: Strategy("ssd", 2, fan_out_budget=3), 7: Strategy("sd", 2), 8: Strategy("ar")}
    policy = Policy(tuple(PolicyEntry(*entry) for entry in strategies.items()))
    spec = default_spec(
        replace(model, int8=False), replace(model, int8=True), policy, max_context=256, kv_pages=20
    )
    write_frozen(freeze(spec), path)


def _cases(config: Path, workload: Workload, count: int) -> list[Case]:
    """Returns requests with the library's answers, each decoded alone, with no draft and no prefix cache."""
    chance, cases = random.Random(0), []
    with Engine.from_config(config, mode="ar", prefix_cache=False) as engine:
        for number in range(count):
            text = workload.prompts[number % len(workload.prompts)].text[: chance.choice([20, 40, 60, 120])]
            settings: dict[str, Any] = {
                "max_tokens": chance.choice([1, 4, 8, 12, 24]),
                "temperature": chance.choice([0, 0.7, 1.0]),
                "top_p": chance.choice([1.0, 0.9]),
                "frequency_penalty": chance.choice([0, 0, 0.5]),
                "stop": chance.choice([None, None, [" the", "."]]),
                "seed": number,
            }
            params, messages = SamplingParams(**settings), [{"role": "user", "content": text}]
            (out,) = engine.chat(messages, params) if number % 2 else engine.generate([text], params)
            body = settings | ({"messages": messages} if number % 2 else {"prompt": text})
            cases.append(Case(body, (out.text, len(out.token_ids), out.finish_reason)))
    return cases


def _answer(documents: Sequence[dict[str, Any]]) -> tuple[str, int, str]:
    choices = [choice for document in documents for choice in document["choices"]]
    pieces = [
        each["text"] if "text" in each else (each.get("delta") or each["message"])["content"]
        for each in choices
    ]
    return "".join(pieces), documents[-1]["usage"]["completion_tokens"], choices[-1]["finish_reason"]


def _send(server: RunningServer, case: Case, stream: bool, leave: bool) -> str:
    """Sends a request and returns its outcome. With `leave`, it asks for a long answer and disconnects."""
    body = case.body | {"stream": stream, "stream_options": {"include_usage": True}}
    if leave:
        body |= {"max_tokens": 100, "ignore_eos": True, "stop": None}
    try:
        with closing(server.connect()) as connection:
            connection.request(
                "POST", "/v1/chat/completions" if "messages" in body else "/v1/completions", json.dumps(body)
            )
            if leave and not stream:
                time.sleep(0.2)
                return "cancelled"
            with connection.getresponse() as response:
                if response.status != 200:
                    return "lost"
                if leave:
                    response.readline()
                    return "cancelled"
                lines = [line.removeprefix(b"data: ") for line in response if line.strip()]
        documents = [json.loads(line) for line in (lines[:-1] if stream else lines)]
        return "right" if _answer(documents) == case.answer else "wrong"
    except (OSError, HTTPException, LookupError, ValueError):
        return "lost"


def soak(config: Path, workload: Workload, requests: int, clients: int) -> list[Finding]:
    cases, chance = _cases(config, workload, min(_DISTINCT, requests)), random.Random(1)
    plan = [(chance.choice(cases), chance.random() < 0.5, number % 10 == 9) for number in range(requests)]
    outcomes: Counter[str] = Counter()
    with running_server(config) as server, ThreadPoolExecutor(clients) as pool:
        start, memory = time.perf_counter(), []
        for number, outcome in enumerate(pool.map(lambda step: _send(server, *step), plan)):
            outcomes[outcome] += 1
            if number in (requests // 4, requests - 1):  # by the first, every buffer has been used
                memory.append(server.memory() / 2**20)
        seconds, deadline = time.perf_counter() - start, time.monotonic() + _SETTLE_SECONDS
        while (end := server.metrics())["ssd_requests_running"] + end["ssd_requests_waiting"]:
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
    counts = ", ".join(f"{outcomes[kind]} {kind}" for kind in ("right", "cancelled", "wrong", "lost"))
    free, pages = end["ssd_kv_free_pages"], end["ssd_kv_pages"]
    seen = ("preemptions", "cached_tokens", "accepted", "cache_hits", "draft_restarts")
    return [
        Finding(
            f"{requests:,} mixed requests from {clients} clients",
            f"{counts}, in {seconds:.0f} s",
            "none wrong or lost",
            not outcomes["wrong"] and not outcomes["lost"],
        ),
        Finding(
            "On the way",
            ", ".join(f"{end[f'ssd_{name}_total']:.0f} {name.replace('_', ' ')}" for name in seen),
        ),
        Finding("Pages free at the end", f"{free:.0f} of {pages:.0f}", "all", free == pages),
        Finding(
            "Memory after a quarter of them, and at the end",
            f"{memory[0]:.0f} MiB, {memory[-1]:.0f} MiB",
            f"within {_MOST_GROWTH:.0%}",
            memory[-1] <= memory[0] * (1 + _MOST_GROWTH),
        ),
    ]
