"""Chooses how ranks add their partial sums. That depends on the links, so a loaded engine is timed."""

import random
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ssd_runtime import Engine, SamplingParams
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.models.reduce_methods import Method, ReduceShape
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.steps.sizes import bucket, buckets
from ssd_tune.tiles.study import rank_tiles
from ssd_tune.tiles.tuning import KernelGain, TileResult

_FEWEST_ROUNDS, _MOST_ROUNDS = 12, 20  # with under 10, no method could win the sign test
_ONE_TOKEN = SamplingParams(max_tokens=1, temperature=0)


def tune_reduction(engine: Engine, row_counts: Sequence[int], seconds: float) -> TileResult:
    """Returns each row count's method, if any clearly beats its default. The most important count is first.

    The engine must be idle, and keeps its policy and tiles. A gain is that of a whole pass, and its seconds
    are the pass's divided by the number of its reductions.
    """
    deadline, spec, shape = time.monotonic() + seconds, engine.spec, engine.reduction
    if shape is None:
        return TileResult()
    passes, reductions = _Passes(engine, shape), 2 * read_config(spec.target).layers + 1
    defaults = {rows: {"method": int(shape.default(rows))} for rows in sorted(row_counts)}
    chosen, gains = dict(defaults), []
    for rows in row_counts:
        default, width = shape.default(rows), bucket(rows, spec.capacity.prefill_chunk)
        if not rows <= width < engine.max_context or time.monotonic() >= deadline:
            continue
        methods = list(dict.fromkeys([default, *shape.methods(width)]))
        timers = [partial(passes.seconds, width, method) for method in methods]
        if time.monotonic() + _FEWEST_ROUNDS * len(timers) * timers[0]() > deadline:
            continue
        for timer in timers[1:]:
            timer()  # captures its step
        tiles = [{"method": int(method)} for method in methods]
        ranking = rank_tiles(tiles, timers, deadline, _MOST_ROUNDS)
        best, each = ranking.finalists[0], ranking.baseline_seconds / reductions
        chosen[rows], speedup = dict(best.tile), best.speedup if best.wins else None
        gains.append(
            KernelGain(shape.key, rows, each, each / best.speedup.value, ranking.trials, False, speedup)
        )
    engine.reconfigure(spec.policy, spec.tiles)
    table = {} if chosen == defaults else {shape.key: chosen}
    return TileResult(table, table, tuple(gains))


class _Passes:
    """Times a pass of any width as the prefill of one prompt, which has a verify's reductions."""

    def __init__(self, engine: Engine, shape: ReduceShape) -> None:
        self._engine, self._key, self._tiles = engine, shape.key, engine.spec.tiles
        chunk = engine.spec.capacity.prefill_chunk
        # Listed, or they would follow the timed width's method and be captured again.
        self._defaults = {rows: {"method": int(shape.default(rows))} for rows in buckets(chunk, chunk)}
        self._vocabulary, self._random = range(read_config(engine.spec.target).vocabulary), random.Random()

    def seconds(self, width: int, method: Method) -> float:
        table = {**self._tiles.target, self._key: self._defaults | {width: {"method": int(method)}}}
        self._engine.reconfigure(Policy.always(Strategy("ar")), replace(self._tiles, target=table))
        prompt = self._random.choices(self._vocabulary, k=width)  # new, so that no cached prefix shortens it
        start = time.perf_counter()
        self._engine.generate([prompt], _ONE_TOKEN)
        return time.perf_counter() - start
