"""Drives an engine, with a fixed number of requests in flight or with requests at fixed times."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from queue import Empty, SimpleQueue
from threading import Event
from typing import TYPE_CHECKING, Any

from ssd_runtime import Delta, EngineError, Output, SamplingParams
from ssd_runtime.structured_outputs import StructuredOutputsParams
from ssd_tune.measure.energy import read_joules
from ssd_tune.measure.sample import Sample

if TYPE_CHECKING:
    from ssd_runtime.engine import Engine, Ticket


@dataclass(frozen=True)
class Load:
    prompts: Sequence[Sequence[int]]
    """Token ids. Give at least `concurrency` of them."""
    max_tokens: int
    concurrency: int = 1
    temperature: float = 0.0
    seed: int = 0
    """Prompt i is sampled with seed + i, so contenders under one numerics write the same texts."""
    ignore_eos: bool = False
    cold: bool = False
    """Empty the prefix cache first. Only then is the time to first token a new prompt's."""
    seeds: Sequence[int] = ()
    """A seed for each prompt, in place of seed + i."""
    seconds: float | None = None
    """After this long, no request starts and the running ones are cut short. The sample may have fewer."""
    rounds: int | None = None
    """The same, once every request of the first batch has decoded this many rounds."""
    grammars: Sequence[StructuredOutputsParams | None] = field(default=(), repr=False)
    """One for each prompt, or none at all."""
    end_tokens: Sequence[int] = ()
    """Those that end a grammar. Under `ignore_eos`, the text after one is free."""
    lengths: Sequence[int] = ()
    """Each prompt's own limit, which `max_tokens` caps."""
    sampling: Sequence[Mapping[str, int | float]] = ()
    """Each prompt's own fields of `SamplingParams`, in place of `temperature`."""
    cached: Sequence[Sequence[int]] = field(default=(), repr=False)
    """Prefixes to put in the prefix cache before the timing starts."""
    times: Sequence[float] = ()
    """The seconds after which each request arrives, however many are in flight then."""

    def length(self, index: int) -> int:
        return min(self.max_tokens, self.lengths[index]) if self.lengths else self.max_tokens

    def params(self, index: int) -> SamplingParams:
        own: Mapping[str, Any] = self.sampling[index] if self.sampling else {"temperature": self.temperature}
        return SamplingParams(
            **own,
            max_tokens=self.length(index),
            seed=self.seeds[index] if self.seeds else self.seed + index,
            ignore_eos=self.ignore_eos,
            structured_outputs=self.grammars[index] if self.grammars else None,
        )

    def answer_length(self, index: int, tokens: Sequence[int]) -> int:
        """Returns an output's length without the free text after its grammar."""
        ends = self.end_tokens if self.grammars and self.grammars[index] else ()
        return next((count for count, token in enumerate(tokens, 1) if token in ends), len(tokens))


def run_load(engine: Engine, load: Load) -> Sample:
    """Starts `concurrency` requests together, and another whenever one ends; or each at its time."""
    if any(load.grammars):
        engine.prepare_grammars(filter(None, load.grammars))  # a server compiles a schema only once
    if load.cold:
        engine.clear_prefix_cache()
    deadline = math.inf if load.seconds is None else time.perf_counter() + load.seconds
    for prefix in takewhile(lambda _: time.perf_counter() < deadline, load.cached):
        engine.generate([list(prefix)], SamplingParams(max_tokens=2, ignore_eos=True))  # a draft reads it too
    ended: SimpleQueue[tuple[int, Output | EngineError]] = SimpleQueue()
    deltas, stopped = [0] * len(load.prompts), Event()

    def stop() -> None:
        stopped.set()
        for ticket in tickets:
            ticket.cancel()

    def deliver(first: int, index: int, event: Delta | EngineError) -> None:
        result = event if isinstance(event, EngineError) else event.output
        deltas[first + index] += 1
        if result is not None:
            ended.put((first + index, result))
        elif load.rounds and not stopped.is_set() and min(deltas[: load.concurrency]) > load.rounds:
            stop()  # on the engine's thread, so before its next round

    def submit(first: int, count: int) -> int:
        if indices := range(len(load.prompts))[first : first + count]:
            prompts = [list(load.prompts[index]) for index in indices]
            params = [load.params(index) for index in indices]
            tickets.append(engine.submit(prompts, params, partial(deliver, first)))
        return len(indices)

    outputs: dict[int, Output] = {}
    tickets: list[Ticket] = []
    joules_before, start = read_joules(engine.binding), time.perf_counter()
    started = 0 if load.times else submit(0, load.concurrency)
    due = deque(start + each for each in load.times)
    while len(outputs) < started or due:
        wake = min(deadline, due[0] if due else math.inf)
        if wake <= time.perf_counter():
            if wake < deadline:
                due.popleft()
                started += submit(started, 1)
            else:
                stop()
                due.clear()
                deadline = math.inf
            continue
        try:
            index, result = ended.get(
                timeout=None if math.isinf(wake) else max(0, wake - time.perf_counter())
            )
        except Empty:
            continue
        if isinstance(result, EngineError):
            raise result
        started += 0 if stopped.is_set() or load.times else submit(started, 1)
        outputs[index] = result
    seconds, joules_after = time.perf_counter() - start, read_joules(engine.binding)
    in_order = [outputs[index] for index in sorted(outputs)]
    ends = [load.answer_length(index, output.token_ids) for index, output in enumerate(in_order)]
    sample = Sample.of_outputs(in_order, load.concurrency, seconds, load.cold, ends)
    if joules_before is not None and joules_after is not None and joules_after > joules_before:
        sample = replace(sample, joules=joules_after - joules_before)
    return replace(
        sample, open_loop=bool(load.times), sum_order=engine.sum_order, fast_paths=engine.fast_paths
    )
