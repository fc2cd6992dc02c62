"""Measures a running stream's gaps while a long prompt is read, under several budgets of tokens."""

import argparse
import random
import statistics
import time
from itertools import pairwise

from ssd_runtime import Engine, SamplingParams


def measure(engine: Engine, tokens: int) -> tuple[list[float], float]:
    """Returns the stream's gaps while the prompt was read, and that prompt's time to first token."""
    prompt, deltas = random.Random(0).choices(range(100, 10_000), k=tokens), []
    engine.clear_prefix_cache()
    running = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    ticket = engine.submit(["Once upon a time"], running, lambda _, delta: deltas.append(delta))
    while len(deltas) < 4:
        time.sleep(0.01)
    (long,) = engine.generate([prompt], SamplingParams(max_tokens=2))
    ticket.cancel()
    engine.clear_prefix_cache()  # waits for the cancellation
    rounds = deltas[-1].output.stats.history
    return [b.time - a.time for a, b in pairwise(rounds) if b.prefill_tokens], long.stats.time_to_first_token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=1500)
    parser.add_argument("--budgets", type=int, nargs="+", default=[128, 32, 16, 8])
    arguments = parser.parse_args()
    print("| `prefill_chunk` | Median gap, ms | Longest gap, ms | First token, s |\n|--:|--:|--:|--:|")
    with Engine.from_models(arguments.target, max_batch=2, prefill_chunk=max(arguments.budgets)) as engine:
        for budget in arguments.budgets:
            engine.reconfigure(prefill_chunk=budget)
            gaps, first = measure(engine, arguments.tokens)
            print(
                f"| {budget} | {1e3 * statistics.median(gaps):.0f} | {1e3 * max(gaps):.0f} | {first:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
