"""Sweeps the peers' settings and runs the comparisons. All that is compared is timed in alternation."""

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.peers.comparisons import Comparison, Contender, describe
from benchmarks.peers.results import Entry, Results, Sweep, speed
from benchmarks.peers.runners import Run, Runner
from benchmarks.peers.stages import Stage
from ssd_runtime import EngineError
from ssd_tune.measure.alternate import alternate


def run_missing(
    comparisons: Sequence[Comparison], tuned: Contender, plain: Contender, results: Results, file: Path
) -> None:
    """Runs what `results` lacks, and writes it after each sweep and comparison. A failure is only noted."""
    results.failures.clear()
    for comparison in comparisons:
        if comparison.name in results.comparisons:
            continue
        started = time.monotonic()
        try:
            for peer in comparison.peers:
                if peer.name not in results.sweeps:
                    results.sweeps[peer.name] = sweep(peer)
                    results.write(file)
            peers = [replace(each, setting=results.sweeps[each.name].best) for each in comparison.peers]
            decodes = any(stage.kind == "decode" for stage in comparison.stages)
            plainly = decodes and not all(each.speculates for each in peers)
            contenders = [tuned, *peers, *([plain] if plainly else [])]
            entries = _time_in_turn(contenders, comparison.stages)
            results.comparisons[comparison.name] = {each.name: each for each in entries}
        except EngineError as error:
            print(f"{comparison.name} failed: {error}", file=sys.stderr)
            results.failures[comparison.name] = str(error)
        results.seconds += time.monotonic() - started
        results.write(file)


def sweep(contender: Contender) -> Sweep:
    best, steps, stage = contender.setting, [], contender.swept_on
    for changes in contender.sweep:
        if changes and stage:
            settings = [best, *({**best, **each} for each in changes)]
            entries = _time_in_turn([replace(contender, setting=each) for each in settings], [stage])
            speeds = [speed(each.runs[stage.kind], stage.kind) for each in entries]
            steps.append(dict(zip(map(describe, settings), speeds, strict=True)))
            best = settings[speeds.index(max(speeds))]
    return Sweep(best, steps)


def _time_in_turn(contenders: Sequence[Contender], stages: Sequence[Stage]) -> list[Entry]:
    def turn(index: int, stage: Stage, number: int) -> Run:
        return runners[index].turn(*stage.request(number, contenders[index].speculates))

    runners: list[Runner] = []
    with ExitStack() as running:
        for each in contenders:
            runners.append(running.enter_context(closing(each.start(each.setting))))
            runners[-1].pause()
        entries = [
            Entry(each.name, runner.version, describe(each.setting), each.speculates, runner.huge_pages())
            for each, runner in zip(contenders, runners, strict=True)
        ]
        for stage in stages:
            print(f"Timing {stage.kind}, in {len(stage.batches)} rounds", file=sys.stderr)
            turns = {index: partial(turn, index, stage) for index in range(len(runners))}
            for entry, runs in zip(entries, alternate(turns, len(stage.batches)).values(), strict=True):
                entry.runs[stage.kind] = runs
                print(f"{speed(runs, stage.kind):8.1f} tok/s  {entry.name} {entry.setting}", file=sys.stderr)
    return entries
