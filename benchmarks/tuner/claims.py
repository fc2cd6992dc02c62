"""Times the winners of finished searches and AR by the wall clock, on prompts that no search has seen."""

import argparse
import math
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

from benchmarks.tables import print_table
from ssd_runtime.frozen import open_config
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.spec import Options
from ssd_tune.compare.baselines import baseline_spec
from ssd_tune.compare.rounds import choose_workload
from ssd_tune.compare.runner import BenchRunner, disturbances, place, sized_for
from ssd_tune.measure import Sample, alternate
from ssd_tune.measure.estimate import estimate_samples
from ssd_tune.results.search_record import read_record
from ssd_tune.workloads.fitting import tokenize_workload


def run(arguments: argparse.Namespace) -> None:
    records = {folder.name: read_record(folder) for folder in arguments.folders}
    opened = {folder.name: open_config(folder / "tuned.json") for folder in arguments.folders}
    claims = {name: each.evidence.contender("winner").results[0] for name, each in records.items()}
    first = next(iter(opened.values()))
    workload = choose_workload(None, first.config)
    prompts = tokenize_workload(workload, first.spec.target)
    # A search takes its prompts from the front of each part.
    unseen = prompts.numbers(held_out=False)[max(each.speed.prompts for each in claims.values()) :]
    loads = [replace(prompts.load([each], workload.max_tokens), cold=True) for each in reversed(unseen)]
    specs = {"AR": baseline_spec(first, "ar", None, ())} | {name: each.spec for name, each in opened.items()}
    specs = {name: sized_for(spec, loads) for name, spec in specs.items()}
    placed = {name: (spec, place(spec, probe_machine())) for name, spec in specs.items()}
    with closing(BenchRunner(placed, Options())) as runner:

        def answer(name: str, number: int) -> Sample:
            return runner.run(name, loads[number])

        runs = {name: partial(answer, name) for name in specs}
        samples = alternate(runs, len(loads), deadline=time.monotonic() + arguments.seconds)
    speeds = {
        name: sum(each.decode_tokens for each in found) / math.fsum(each.decode_seconds for each in found)
        for name, found in samples.items()
    }
    estimates, best, rows = estimate_samples(samples), max(records, key=speeds.__getitem__), []
    for name, record in records.items():
        claim, speedup = claims[name].speedup, speeds[name] / speeds["AR"]
        holds = min(claim.low, 0.9 * claim.value) <= speedup <= max(claim.high, 1.1 * claim.value)
        rows.append(
            [
                name,
                record.evidence.contender("winner").label,
                f"{record.evidence.seconds:.0f} s",
                f"{record.cost_model_error:.1%}",
                f"{claim.text(2, '×')}, ±{(claim.high - claim.low) / 2 / claim.value:.1%}",
                f"{speedup:.2f}×: {'holds' if holds else 'MISSED'}",
                estimates.speed(name, over=best).interval.text(3),
            ]
        )
    header = ["Search", "Winner", "Took", "Cost model's error", "Claim", "By the wall clock", "Over the best"]
    print_table(header, rows)
    print(f"{len(samples['AR'])} prompts each. AR gave {estimates.speed('AR').interval.text()} tok/s.")
    print(*disturbances([each for found in samples.values() for each in found]))
