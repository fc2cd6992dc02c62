"""The runtime's own claims: overlap, waiting, memory, and growth with context and batch."""

import argparse
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, cycle, islice

import psutil

from benchmarks.prompts import add_models, add_prompts, read_prompts
from benchmarks.tables import print_table
from ssd_runtime import Engine
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.placement import Placement
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.timeline import WAIT, Span
from ssd_tune.measure import Load, Sample, alternate, run_load, speedup, summarize

ONE_PLUS_ONE = Placement("cpu", 1, 1, "cpu", 1)
Prompts = Sequence[Sequence[int]]


def waiting_share(spans: Iterable[Span]) -> float:
    """Returns the share of the target's decoding time that it spent waiting for the draft."""
    decoding = [span for span in spans if span.track == "target" and span.name != "prefill"]
    total = sum(span.end - span.start for span in decoding)
    return sum(span.end - span.start for span in decoding if span.name == WAIT) / total if total else 0.0


def compare(engine: Engine, strategies: Sequence[Strategy], prompts: Prompts, tokens: int) -> None:
    """Each strategy on each prompt, in alternation, against the fastest SD among them."""
    spans: dict[Strategy, list[Span]] = {strategy: [] for strategy in strategies}

    def run(strategy: Strategy, number: int) -> Sample:
        engine.reconfigure(Policy.always(strategy))
        with engine.timeline() as recorded:
            sample = run_load(engine, Load([prompts[number]], tokens))
        spans[strategy] += recorded
        return sample

    samples = alternate({strategy: partial(run, strategy) for strategy in strategies}, len(prompts))
    speeds = {strategy: summarize(each) for strategy, each in samples.items()}
    best_sd = max((s for s in strategies if s.mode == "sd"), key=lambda s: speeds[s].tokens_per_second.value)
    rows = []
    for strategy, speed in speeds.items():
        ratio = speedup(samples[strategy], samples[best_sd]).text(2, "×") if strategy != best_sd else ""
        hits = "" if speed.hit_rate is None else f"{speed.hit_rate:.0%}"
        waits = f"{waiting_share(spans[strategy]):.1%}"
        rows.append((strategy.label, f"{speed.tokens_per_second.value:.1f}", ratio, hits, waits))
    print_table(("Setting", "tok/s", "Over the best SD", "Hits", "Target waits"), rows)


def overlap(arguments: argparse.Namespace, prompts: Prompts) -> None:
    """SSD against SD, with the target on one core and the draft on another."""
    strategies = [Strategy("sd", length) for length in arguments.lengths]
    strategies += [Strategy("ssd", k, fan_out_budget=b) for k in arguments.lengths for b in arguments.budgets]
    with Engine.from_models(
        arguments.target, arguments.draft, placement=ONE_PLUS_ONE, int8_draft=arguments.int8, max_batch=1
    ) as engine:
        compare(engine, strategies, prompts[: arguments.rounds], arguments.tokens)


def resident_bytes() -> int:
    """Proportional set size, summed over this process and its children."""
    total = 0
    for process in (own := psutil.Process(), *own.children(recursive=True)):
        try:
            total += process.memory_full_info().pss
        except psutil.NoSuchProcess:
            continue
    return total


def memory(arguments: argparse.Namespace, prompts: Prompts) -> None:
    """The peak of an SSD engine, loading included, with its whole KV pool in use."""
    readings, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            readings.append(resident_bytes())

    threading.Thread(target=watch, daemon=True).start()
    with Engine.from_models(arguments.target, arguments.draft, max_context=512, kv_pages=32) as engine:
        run_load(engine, Load(prompts[:6], 16, concurrency=4))
        done.set()
    spec = engine.spec
    models = [read_config(source).shapes() for source in (spec.target, spec.draft) if source]
    weights = sum(shapes.weight_bytes for shapes in models)
    slots = spec.capacity.kv_slots
    pool = slots * sum(shapes.kv_bytes_per_token(spec.numerics.kv) for shapes in models)
    print_table(
        ("Peak", "Weights", "KV pool"), [[f"{n / 1e9:.2f} GB" for n in (max(readings), weights, pool)]]
    )


def growth(arguments: argparse.Namespace, prompts: Prompts) -> None:
    """Plain decoding on all cores. Memory is what the process gained since it loaded."""
    header = "Prompt", "Batch", "First token", "Step", "tok/s", "Memory gained", "KV held"
    print_table(header, _growth_rows(arguments.target, prompts))


def _growth_rows(target: str, prompts: Prompts) -> Iterator[list[object]]:
    text = cycle(chain.from_iterable(prompts))
    cases = [(16, 1), (16, 8), (16, 32), (500, 1), (4000, 1)]
    with Engine.from_models(target, max_batch=32, max_context=4096, prefix_cache=False) as engine:
        per_token = read_config(engine.spec.target).shapes().kv_bytes_per_token(engine.spec.numerics.kv)
        loaded = resident_bytes()
        for length, batch in sorted(cases, key=lambda case: case[1] * (case[0] + case[1])):
            tokens = batch + 12  # so that the batch is full for a while
            load = Load([list(islice(text, length)) for _ in range(batch)], tokens, batch, ignore_eos=True)
            sample = run_load(engine, load)
            gained, held = resident_bytes() - loaded, batch * (length + tokens) * per_token
            first, step = sample.requests[0].first_token_seconds, sample.seconds_per_round
            speeds = f"{first:.2f} s", f"{1000 * step:.0f} ms", f"{sample.tokens_per_second:.1f}"
            yield [length, batch, *speeds, f"{gained / 1e6:.0f} MB", f"{held / 1e6:.0f} MB"]


PARTS: Mapping[str, Callable[[argparse.Namespace, Prompts], None]] = {
    "overlap": overlap,
    "memory": memory,
    "growth": growth,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    add_models(parser)
    add_prompts(parser)
    parser.add_argument("--rounds", type=int, default=6, help="prompts, each decoded with every setting")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--int8", action="store_true", help="quantise the draft")
    parser.add_argument("--lengths", type=int, nargs="+", default=[3, 5])
    parser.add_argument("--budgets", type=int, nargs="+", default=[8])
    arguments = parser.parse_args()
    PARTS[arguments.part](arguments, read_prompts(arguments))


if __name__ == "__main__":
    main()
