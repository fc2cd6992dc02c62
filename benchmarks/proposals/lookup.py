"""Times lookup against plain decoding and the draft, in alternation. It needs a quiet machine."""

import argparse
from collections.abc import Sequence
from functools import partial

from benchmarks.prompts import read_prompts
from benchmarks.proposals.copying import PROMPTS
from benchmarks.tables import print_table
from ssd_runtime import Engine, Policy, Strategy
from ssd_tune.measure import Load, Sample, alternate, run_load, speedup, summarize

AR, LOOKUP = Strategy("ar"), Strategy("sd", 15, proposer="lookup")
DRAFTS = Strategy("sd", 7), Strategy("sd", 15, min_confidence=0.5)
BOTH = Strategy("sd", 15, proposer="both", min_confidence=0.5)


def _compare(
    engine: Engine, strategies: Sequence[Strategy], prompts: Sequence[Sequence[int]], tokens: int
) -> dict[Strategy, list[Sample]]:
    def decode(strategy: Strategy, number: int) -> Sample:
        engine.reconfigure(Policy.always(strategy))
        return run_load(engine, Load([prompts[number]], tokens))

    samples = alternate({each: partial(decode, each) for each in strategies}, len(prompts))
    rows = []
    for strategy, own in samples.items():
        speed, ratio = summarize(own), speedup(own, samples[AR]).text(2, "×") if strategy != AR else ""
        rows.append(
            (strategy.label, f"{speed.tokens_per_second.value:.1f}", ratio, f"{speed.tokens_per_round:.2f}")
        )
    print_table(("Strategy", "tok/s", "Over AR", "Tokens a round"), rows)
    return samples


def run(arguments: argparse.Namespace) -> None:
    models = arguments.target, arguments.draft
    with Engine.from_models(*models, mode="sd", int8_draft=True, max_batch=1, max_context=512) as engine:
        print("Answers that repeat their prompt:\n")
        prompts = engine.chat_prompts([[{"role": "user", "content": each}] for each in PROMPTS])
        samples = _compare(engine, [AR, LOOKUP, *DRAFTS, BOTH], prompts, arguments.tokens)
        best = max(DRAFTS, key=lambda each: summarize(samples[each]).tokens_per_second.value)
        print(f"{BOTH.label} over {best.label}: {speedup(samples[BOTH], samples[best]).text(2, '×')}\n")
        print("The other prompts:\n")
        _compare(engine, [AR, LOOKUP], read_prompts(arguments)[: arguments.count], arguments.tokens)
