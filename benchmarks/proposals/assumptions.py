"""Sets what `plan` and lookup assume beside a replay of the target's answers. Nothing is timed."""

import argparse
from collections.abc import Iterator, Sequence
from statistics import fmean

from benchmarks.prompts import read_workload, short_prompts
from benchmarks.proposals.answers import answer
from benchmarks.proposals.copying import PROMPTS
from benchmarks.tables import print_table
from ssd_runtime import ModelSource, Strategy
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.speculation.matching import LONGEST_MATCH, copy_chance
from ssd_runtime.speculation.trace import DraftTrace
from ssd_tune.plan.proposals import grown_round
from ssd_tune.search.passes.predict.replay import Replayer
from ssd_tune.workloads import Prompt

_CHAIN, _LOOKUP = Strategy("sd", 6), Strategy("sd", 15, proposer="lookup")
_GROWN = Strategy("sd", 8, min_confidence=0.4), Strategy("sd", 6, tree_nodes=31)
_MATCHES = (1, 1), (2, 3), (4, 7), (8, LONGEST_MATCH - 1), (LONGEST_MATCH, LONGEST_MATCH)
_EDITS = "Edits and quotations"


def run(arguments: argparse.Namespace) -> None:
    tokenizer, files = Tokenizer.load(ModelSource(arguments.target)), [[each] for each in arguments.prompts]
    workloads = list(map(read_workload, files or [[]]))
    sets = {
        w.name: short_prompts(w.prompts, tokenizer)[: arguments.count // len(workloads)] for w in workloads
    }
    sets[_EDITS] = [Prompt((("user", each),)).token_ids(tokenizer) for each in PROMPTS]
    made = iter(answer(arguments, [prompt for some in sets.values() for prompt in some]).traces)
    traces = {name: [next(made) for _ in some] for name, some in sets.items()}

    ordinary = Replayer([each for name, some in traces.items() if name != _EDITS for each in some])
    chain = ordinary.replay(_CHAIN)
    acceptance = chain.accepted / (chain.accepted + chain.rejections)
    print(f"Without the edits: {ordinary.tokens} tokens, and an acceptance of {acceptance:.2f}.\n")
    rows = [
        (s.label, f"{grown_round(s, acceptance).tokens:.2f}", f"{ordinary.replay(s).tokens_per_round:.2f}")
        for s in (_CHAIN, *_GROWN)
    ]
    print_table(("Tokens a round", "By `plan`", "By replay"), rows)
    print_table(("Answers to", "`copied`", "Rows in vain"), (_copied(*each) for each in traces.items()))
    everything = [each for some in traces.values() for each in some]
    print_table(("Match", "Tokens", "Assumed chance", "Right"), _chances(everything))


def _copied(name: str, traces: Sequence[DraftTrace]) -> tuple[str, str, str]:
    found = Replayer(traces).replay(_LOOKUP)
    in_vain = found.shape.size - found.accepted / found.rounds
    return name, f"{1 - 1 / found.tokens_per_round:.2f}", f"{in_vain:.1f}"


def _chances(traces: Sequence[DraftTrace]) -> Iterator[tuple[object, ...]]:
    pairs = [pair for each in traces for pair in zip(each.match_lengths, each.lookup_matches, strict=True)]
    for low, high in _MATCHES:
        if found := [(copy_chance(length), right > 0) for length, right in pairs if low <= length <= high]:
            shares = (f"{fmean(column):.0%}" for column in zip(*found, strict=True))
            yield low if low == high else f"{low}–{high}", len(found), *shares
