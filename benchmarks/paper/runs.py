"""Runs of the real engine. Each is stored as it ends, so a second call does only what is missing."""

import argparse
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

from benchmarks.prompts import read_prompts
from ssd_runtime import Engine
from ssd_runtime.placement import Placement
from ssd_runtime.policy import Fallback, Policy, Strategy
from ssd_runtime.speculation.draft_model.tracer import DraftTracer
from ssd_runtime.speculation.trace import DraftTrace
from ssd_tune.cache import PassCache
from ssd_tune.measure import Load, Sample, alternate, run_load, speedup, summarize

_BATCH = 8


class Runs:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._store = arguments, PassCache(arguments.store)
        self._prompts = read_prompts(arguments)[: arguments.count]
        self._key = [arguments.target, arguments.draft, self._prompts, arguments.tokens]

    @cached_property
    def _engine(self) -> Engine:
        placement = Placement("cpu", 1, 1, "cpu", 1)
        target, draft = self._arguments.target, self._arguments.draft
        return Engine.from_models(
            target, draft, placement=placement, max_batch=16, max_context=512, draft_timeout=600
        )

    def _load(self, temperature: float) -> Load:
        return Load(self._prompts, self._arguments.tokens, _BATCH, temperature)

    def decode(self, strategy: Strategy, temperature: float) -> dict[str, Any]:
        """Returns the runtime's own counts and its answers, which do not depend on timing."""
        key = [self._key, strategy, temperature]
        found: dict[str, Any] | None = self._store.get("decode", key)
        if found is None:
            self._engine.reconfigure(Policy.always(strategy))
            sample = run_load(self._engine, self._load(temperature))
            speed = summarize([sample])
            found = {
                "hit_rate": speed.hit_rate,
                "lookups": sample.cache_lookups,
                "tokens_per_round": speed.tokens_per_round,
                "answers": [request.token_ids for request in sample.requests],
            }
            self._store.put("decode", key, found)
        return found

    def trace(self, answers: Sequence[Sequence[int]], temperature: float) -> list[DraftTrace]:
        key, load = [self._key, answers, temperature], self._load(temperature)
        found = self._store.get("trace", key)
        if found is None:
            with closing(DraftTracer(self._engine.spec, self._engine.binding.ranks[0])) as tracer:
                found = [
                    asdict(tracer.trace(prompt, answer, load.params(index)))
                    for index, (prompt, answer) in enumerate(zip(self._prompts, answers, strict=True))
                ]
            self._store.put("trace", key, found)
        return [DraftTrace(**each) for each in found]

    def fallbacks(self, strategy: Strategy, batch: int) -> dict[str, Any]:
        """Times both fallbacks, and returns the speed with `ngram` over that with `draft`."""
        key = [self._key, strategy, batch]
        found: dict[str, Any] | None = self._store.get("fallbacks", key)
        if found is None:
            rounds = max(3, 8 // batch)
            names: tuple[Fallback, ...] = ("draft", "ngram")
            runs = {name: partial(self._time, replace(strategy, fallback=name), batch) for name in names}
            samples = alternate(runs, rounds)
            found = asdict(speedup(samples["ngram"], samples["draft"]))
            found |= {name: summarize(samples[name]).tokens_per_second.value for name in names}
            self._store.put("fallbacks", key, found)
        return found

    def _time(self, strategy: Strategy, batch: int, number: int) -> Sample:
        self._engine.reconfigure(Policy.always(strategy))
        prompts = [self._prompts[(number * batch + row) % len(self._prompts)] for row in range(batch)]
        return run_load(self._engine, Load(prompts, 32 + batch, batch, ignore_eos=True))
