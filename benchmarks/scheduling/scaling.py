"""Measures the simulator's time and memory as a trace grows, at a light load and under overload."""

import random
import time
import tracemalloc

from ssd_runtime import Capacity, Policy, PolicyEntry, Strategy
from ssd_tune.simulation import Limits, Request, Server, Work, highest_rate, poisson, simulate


class MadeUpCosts:
    """The times need only be plausible: it is the simulator that is measured."""

    def step_seconds(self, work: Work) -> float:
        rows = work.batch + work.speculating * work.strategy.lookahead + work.prefill_tokens
        return 0.01 + 1e-4 * rows + 0.003 * bool(work.speculating)

    def draft_prefill_seconds(self, start: int, end: int) -> float:
        return 0.001 + 1e-5 * (end - start)

    def round_tokens(self, strategy: Strategy, request: int) -> float:
        return 2.5


def trace(count: int, rate: float) -> list[Request]:
    """Prompts of 600 to 1,400 tokens, of which 512 are shared, and answers of 20 to 280."""
    draw = random.Random(0)
    return poisson(
        [Request(draw.randint(600, 1400), draw.randint(20, 280), prefix=range(32)) for _ in range(count)],
        rate,
    )


def main() -> None:
    policy = Policy((PolicyEntry(1, Strategy("sd", 3)), PolicyEntry(9, Strategy("ar"))))
    server = Server(Capacity(max_batch=32, kv_pages=4096, prefill_chunk=512), policy, MadeUpCosts())
    print("| Requests a second | Requests | Steps | Seconds | Peak memory, MiB |\n|--:|--:|--:|--:|--:|")
    for rate in (2, 100):
        for count in (500, 5000):
            requests, start = trace(count, rate), time.process_time()
            steps, seconds = simulate(server, requests).steps, time.process_time() - start
            tracemalloc.start()
            simulate(server, requests)
            peak = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            print(f"| {rate} | {count:,} | {steps:,} | {seconds:.2f} | {peak:.1f} |", flush=True)
    start = time.process_time()
    highest_rate(server, trace(500, 1), Limits(ttft=0.5, tpot=0.02, percentile=95))
    print(f"\nFinding the highest rate on 500 requests: {time.process_time() - start:.1f} s")


if __name__ == "__main__":
    main()
