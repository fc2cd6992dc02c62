"""Counts each strategy's rounds. Nothing is timed.

The target's answers judge the real draft's proposals. The whole engine runs the first prompts too, and must
give the same rounds.
"""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.prompts import read_prompts
from benchmarks.proposals.answers import Ids, answer
from benchmarks.tables import print_table
from ssd_kernels.backend import NO_TOKEN
from ssd_kernels.settings import pack_settings
from ssd_runtime import Device, Engine, EngineSpec, Options, Policy, Strategy
from ssd_runtime.files.atomic import write_atomically
from ssd_runtime.speculation.draft_model.runner import LocalDraft, load_draft, open_draft_device
from ssd_runtime.speculation.draft_model.wire import Query
from ssd_runtime.steps.segment import Segment
from ssd_runtime.steps.sizes import query_tokens
from ssd_runtime.timeline import TimelineRecorder
from ssd_runtime.workers.messages import encode_json
from ssd_tune.cache import PassCache
from ssd_tune.search.passes.predict.replay import Replayer

CHAIN = Strategy("sd", 6)
STRATEGIES = (
    CHAIN,
    Strategy("sd", 16, min_confidence=0.4),
    *(replace(CHAIN, tree_nodes=nodes) for nodes in (15, 31)),
    Strategy("sd", 12, tree_nodes=31, min_confidence=0.1),
    *(Strategy("ssd", 6, fan_out_budget=24, tree_nodes=nodes) for nodes in (0, 31)),
)


class Counted(NamedTuple):
    tokens: int
    drafted: int
    hit: bool | None


def judged_rounds(draft: LocalDraft, strategy: Strategy, prompt: Ids, reply: Ids) -> Iterator[Counted]:
    text, known, outcome = [*prompt, *reply], len(prompt) + 1, None

    def segment(start: int, end: int) -> Segment:
        return Segment(text[start:end], start, range(len(text) // 16 + 2), pack_settings())

    written = 0
    while known < len(text):
        first = max(written, known - query_tokens(strategy))
        for start in range(written, first, 64):
            draft.prefill(segment(start, min(start + 64, first)))
        queries = [Query(0, segment(first, known), outcome)]
        (proposal,) = draft.draft(queries, strategy)
        draft.look_ahead(queries, [proposal], strategy)
        depths = [0]
        for parent in proposal.parents:
            depths.append(depths[parent] + 1)
        path = proposal.accepted_path([(text + [NO_TOKEN] * 17)[known + depth] for depth in depths])
        yield Counted(min(len(path), len(text) - known), len(proposal.tokens), proposal.hit)
        written, known, outcome = known, known + len(path), path[-1] if strategy.branches else None


def count_rounds(
    spec: EngineSpec, strategy: Strategy, texts: Sequence[tuple[Ids, Ids]]
) -> list[list[Counted]]:
    spec = replace(spec, policy=Policy.always(strategy), capacity=replace(spec.capacity, max_batch=1))
    with closing(open_draft_device(spec, Device(), Options())) as backend:
        draft = LocalDraft(load_draft(spec, backend), spec, TimelineRecorder())
        return [list(judged_rounds(draft, strategy, *text)) for text in texts]


def run(arguments: argparse.Namespace) -> None:
    store, prompts = PassCache(arguments.store), read_prompts(arguments)[: arguments.count]
    spec, params, texts, traces = answer(arguments, prompts)
    key = [arguments.target, arguments.draft, prompts, arguments.tokens]
    write_atomically(Path(arguments.store, "traces.json"), encode_json(list(map(asdict, traces))).decode())

    counted: dict[Strategy, list[list[Counted]]] = {}
    for strategy in STRATEGIES:
        found: Any = store.get("rounds", [key, strategy], list[list[Counted]])
        counted[strategy] = found or count_rounds(spec, strategy, texts)
        store.put("rounds", [key, strategy], counted[strategy])
    print(f"{len(prompts)} prompts, {sum(len(each) for _, each in texts)} tokens.\n")
    _print(counted, Replayer(traces))

    with Engine(spec, options=Options(draft_timeout=600)) as engine:
        for strategy, rounds in counted.items() if arguments.checked else ():
            engine.reconfigure(Policy.always(strategy))
            outputs = engine.generate(prompts[: arguments.checked], params)
            real = [[(each.tokens, each.hit) for each in output.stats.history] for output in outputs]
            same = real == [[(each.tokens, each.hit) for each in own] for own in rounds[: len(real)]]
            print(f"{strategy.label}: the engine's rounds are {'the same' if same else 'DIFFERENT'}.")


def _print(counted: dict[Strategy, list[list[Counted]]], replayer: Replayer) -> None:
    rows, chain_rounds = [], sum(map(len, counted[CHAIN]))
    for strategy, by_prompt in counted.items():
        rounds, replayed = [each for own in by_prompt for each in own], replayer.replay(strategy)
        hits = [each.hit for each in rounds if each.hit is not None]
        rows.append(
            (
                strategy.label,
                f"{sum(each.tokens for each in rounds) / len(rounds):.2f}",
                f"{chain_rounds / len(rounds):.2f}×",
                f"{1 + sum(each.drafted for each in rounds) / len(rounds):.1f}",
                f"{sum(hits) / len(hits):.0%}" if hits else "",
                f"{replayed.tokens_per_round:.2f}" + (f", {replayed.hit_rate:.0%}" if hits else ""),
            )
        )
    print_table(("Strategy", "Tokens a round", "Over the chain", "Rows", "Hits", "By replay"), rows)
