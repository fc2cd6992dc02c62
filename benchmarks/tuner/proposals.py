"""Searches simulated machines with a real draft's traces, and sets the winner beside the best fixed chain."""

import argparse
import json
from dataclasses import replace
from statistics import median

from benchmarks.tables import print_table
from ssd_runtime.speculation.trace import DraftTrace
from tests.support.simulation import MACHINES, Simulation, chain_space, simulate
from tests.support.simulation.text import TracedDraft
from tests.support.simulation.truth import Truth

_MAX_TOKENS = 128


def run(arguments: argparse.Namespace) -> None:
    traces = [DraftTrace(**each) for each in json.loads(arguments.traces.read_text())]
    draft, rows, gains = TracedDraft.of(traces), [], {}
    for name in arguments.machine:
        for seed in range(arguments.seeds):
            found = simulate(replace(MACHINES[name](seed), draft=draft), seed, max_tokens=_MAX_TOKENS)
            ranking = found.measured.ranking
            (winner,), chain = ranking.roles["winner"].candidates, ranking.roles.get("chain")
            speed, claim = found.true_speed(winner), ranking.over_chain.get(winner)
            gains.setdefault(name, []).append(claim.value if claim else 1.0)
            rows.append(
                (
                    f"{name}, seed {seed}",
                    winner.label,
                    chain.candidates[0].label if chain and claim else "",
                    claim.text(2, "×") if claim else "",
                    f"{speed / _best_chain(found):.2f}×",
                )
            )
    print(f"Simulated, from {len(traces)} traces with {sum(len(each.ranks) for each in traces)} tokens.\n")
    header = "Machine", "Winner", "Its best chain", "Predicted gain", "Over the true best chain"
    print_table(header, rows)
    for name, found in gains.items():
        print(f"{name}: the median predicted gain is {median(found):.2f}×.")


def _best_chain(found: Simulation) -> float:
    return Truth(found.runner, chain_space(), found.measured.problem.deployments, _MAX_TOKENS).optimum()[1]
