"""The tile pass for one site's target and draft. It runs in the site's worker, before the engine loads."""

import gc
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from ssd_kernels.backend import Backend
from ssd_kernels.tiles import Shape
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.models.config import ModelShapes
from ssd_runtime.spec import Tiles
from ssd_runtime.speculation.draft_model.runner import open_draft_device
from ssd_runtime.steps.loading import open_device
from ssd_tune.cache import PassCache
from ssd_tune.results.search_record import TileGain
from ssd_tune.search.rig import TileFindings, TileJob
from ssd_tune.tiles import TileResult, tune_tiles

_DRAFT_SHARE, _FREE_ORDER_SHARE = 0.3, 0.15
_VERIFY_ROWS = 4


def tune_site_tiles(job: TileJob) -> TileFindings:
    spec, binding, deadline = job.spec, job.binding, time.monotonic() + job.seconds
    on_target = partial(open_device, spec.numerics, binding.ranks[0], job.options)
    shapes = read_config(spec.target).shapes(spec.placement.ranks)
    draft = TileResult()
    if spec.draft:
        on_draft = (
            partial(open_draft_device, spec, binding.draft, job.options) if binding.draft else on_target
        )
        draft_shapes = read_config(spec.draft).shapes(1, spec.draft.int8)
        draft = _tune(job, on_draft, draft_shapes, "draft", job.draft_rows, _DRAFT_SHARE * job.seconds)
    free = None
    if spec.numerics.deterministic and _has_order_to_free(on_target, shapes):
        unordered = partial(
            open_device, replace(spec.numerics, deterministic=False), binding.ranks[0], job.options
        )
        free = _tune(job, unordered, shapes, "target", [_VERIFY_ROWS], _FREE_ORDER_SHARE * job.seconds)
    seconds = max(deadline - time.monotonic(), job.seconds / 2)
    target = _tune(job, on_target, shapes, "target", job.target_rows, seconds)
    gc.collect()
    torch.cuda.empty_cache()

    results: dict[Literal["target", "draft"], TileResult] = {"target": target, "draft": draft}
    gains = [(model, gain) for model, result in results.items() for gain in result.gains]
    gain = _free_order_gain(shapes, target, free) if free else 1.0 if spec.placement.ranks == 1 else None
    return TileFindings(
        sets={
            "tuned": Tiles(target.table, draft.table),
            "runner_up": Tiles(target.runners_up, draft.runners_up),
        },
        gains=tuple(
            TileGain(model, g.shape, g.rows, g.default_seconds, g.tuned_seconds) for model, g in gains
        ),
        nondeterministic_gain=gain if spec.numerics.deterministic else None,
        cached=any(each.cached for each in target.gains),
    )


def _tune(
    job: TileJob,
    opened: Callable[[], Backend],
    shapes: ModelShapes,
    role: str,
    rows: Sequence[int],
    seconds: float,
) -> TileResult:
    cache, folder = PassCache(job.passes_dir), Path(job.config_dir) if job.config_dir else None

    def tune() -> TileResult:
        backend = opened()
        try:
            backend.claim_thread()
            return tune_tiles(
                backend, shapes, rows, seconds, hardware=job.devices[role], cache=cache, config_dir=folder
            )
        finally:
            backend.close()

    with ThreadPoolExecutor(1) as thread:  # a claimed thread stays tied to its device
        return thread.submit(tune).result()


def _has_order_to_free(opened: Callable[[], Backend], shapes: ModelShapes) -> bool:
    backend = opened()
    try:
        ops: list[Shape] = [*shapes.linear_calls, shapes.attention]
        return any(map(backend.order_parameters, ops))
    finally:
        backend.close()


def _free_order_gain(shapes: ModelShapes, held: TileResult, free: TileResult) -> float | None:
    """The ratio of a verify's kernel times, over the kernels that both passes had time for."""
    calls = {shape.key: count for shape, count in shapes.linear_calls.items()}
    calls[shapes.attention.key] = shapes.layers
    # Each is taken relative to the default tile, which was timed in turn with it.
    ratios = {each.shape: each.tuned_seconds / each.default_seconds for each in free.gains}
    both = [each for each in held.gains if each.rows == _VERIFY_ROWS and each.shape in ratios]
    if not both:
        return None
    freed = sum(calls[g.shape] * min(g.tuned_seconds, g.default_seconds * ratios[g.shape]) for g in both)
    return sum(calls[g.shape] * g.tuned_seconds for g in both) / freed
