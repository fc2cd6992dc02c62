"""One JSON line in for each batch of prompts, and one out with its timings."""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Trace:
    """One request: when each piece of its answer arrived, and how many tokens it held."""

    times: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    text: str = ""

    def mark(self, tokens: int) -> None:
        if tokens:
            self.times.append(time.perf_counter())
            self.counts.append(tokens)


Generate = Callable[[list[list[int]], int], list[Trace]]


def answer_requests(load: Callable[[dict[str, Any]], tuple[Generate, str]]) -> None:
    """Answers each line of stdin. `load` turns the settings in argv into a greedy generator and a version."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what the engine prints goes to the log
    generate, version = load(json.loads(sys.argv[1]))
    print(json.dumps(version), file=replies)
    for line in sys.stdin:
        prompts, max_tokens = json.loads(line)
        start = time.perf_counter()
        traces = generate(prompts, max_tokens)
        print(json.dumps([start, [asdict(trace) for trace in traces]]), file=replies)
