"""Shares a tile job's time among the draft and the target. Runs in the worker, beside its idle engine."""

import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

import torch

from ssd_kernels.backend import Backend
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.engine import Engine
from ssd_runtime.models.shapes import ModelShapes
from ssd_runtime.placement import Binding
from ssd_runtime.spec import EngineSpec, Options, Tiles
from ssd_runtime.speculation.draft_model.runner import open_draft_device
from ssd_runtime.steps.loading import open_device
from ssd_tune.cache import PassCache
from ssd_tune.results.search_record import TileGain
from ssd_tune.search.runner import TileJob, TunedTiles
from ssd_tune.tiles import TileResult, tune_tiles
from ssd_tune.tiles.compile_pool import CompilePool, spare_processes
from ssd_tune.tiles.reduction import tune_reduction
from ssd_tune.tiles.tuning import calls_per_pass, compile_ahead

Result = TypeVar("Result")
Opener = Callable[[], Backend]
_DRAFT_SHARE, _FREE_ORDER_SHARE, _REDUCTION_SHARE = 0.3, 0.15, 0.2
_LIKELY_ROWS = {"target": (8, 1), "draft": (12, 1)}  # other counts up to 15 mostly share these binaries


def tune_models(
    spec: EngineSpec,
    binding: Binding,
    options: Options,
    job: TileJob,
    folder: Path | None,
    engine: Engine | None = None,
) -> TunedTiles:
    """Tunes the draft's tiles and the target's. `folder` may hold the user's own tile spaces.

    The ranks' reduction is tuned too, if their `engine` is loaded.
    """
    deadline, reduction = time.monotonic() + job.seconds, TileResult()
    if engine and spec.placement.ranks > 1:
        reduction = tune_reduction(engine, job.target_rows, _REDUCTION_SHARE * job.seconds)
    job = replace(job, seconds=deadline - time.monotonic())
    processes = spare_processes(spec.placement.gpus + 1)
    pool = CompilePool(max(1, processes // 2) if spec.placement.draft == "gpu" else processes)  # two jobs run
    with closing(pool):
        return _tune_kernels(spec, binding, options, job, folder, pool, reduction)


@contextmanager
def compiling_ahead(
    spec: EngineSpec, architectures: Mapping[str, int], folder: Path | None
) -> Iterator[None]:
    """Compiles likely tiles into Triton's cache during the block, for each role that has an architecture."""
    from ssd_kernels.triton.backend import TritonBackend  # only a GPU needs Triton
    from ssd_kernels.triton.launcher import DryLauncher

    shapes = {"target": read_config(spec.target).shapes(spec.placement.ranks)}
    if spec.draft:
        shapes["draft"] = read_config(spec.draft).shapes()
    with closing(CompilePool(spare_processes(2 * spec.placement.gpus))) as pool:
        for role, architecture in architectures.items():
            is_free = role == "draft" and spec.placement.draft_is_worker
            numerics = replace(spec.numerics, deterministic=False) if is_free else spec.numerics
            backend = TritonBackend(numerics, DryLauncher(architecture))
            compile_ahead(pool, backend, shapes[role], _LIKELY_ROWS[role], folder)
        yield


def _tune_kernels(
    spec: EngineSpec,
    binding: Binding,
    options: Options,
    job: TileJob,
    folder: Path | None,
    pool: CompilePool,
    reduction: TileResult,
) -> TunedTiles:
    tune_in_cache = partial(tune_tiles, cache=PassCache(options.cache_dir), config_dir=folder, pool=pool)

    def tune(opener: Opener, shapes: ModelShapes, role: str, rows: Sequence[int], end: float) -> TileResult:
        def run(backend: Backend) -> TileResult:
            if backend.device.type == "cpu":
                pool.close()  # it would take the cores that are timed
            return tune_in_cache(backend, shapes, rows, end - time.monotonic(), hardware=job.devices[role])

        return _on_device(opener, run) if rows else TileResult()

    deadline, numerics = time.monotonic() + job.seconds, spec.numerics
    on_target = partial(open_device, numerics, binding.ranks[0], options)
    shapes, draft, free = read_config(spec.target).shapes(spec.placement.ranks), TileResult(), None
    has_fixed_order = (
        numerics.deterministic and job.target_rows and _on_device(on_target, partial(_has_order, shapes))
    )
    # The draft is last, and gets what the target leaves: its small shapes are further from the roofline.
    end = deadline - (_DRAFT_SHARE * job.seconds if spec.draft and job.draft_rows else 0)
    for_free = _FREE_ORDER_SHARE * job.seconds if has_fixed_order else 0
    target = tune(on_target, shapes, "target", job.target_rows, end - for_free)
    if has_fixed_order:
        unordered = partial(open_device, replace(numerics, deterministic=False), binding.ranks[0], options)
        free = tune(unordered, shapes, "target", job.target_rows[:1], time.monotonic() + for_free)
    if spec.draft:
        on_draft = partial(open_draft_device, spec, binding.draft, options) if binding.draft else on_target
        draft_shapes = read_config(spec.draft).shapes()
        draft = tune(on_draft, draft_shapes, "draft", job.draft_rows, deadline)

    gain = None
    if free:
        gain = _free_order_gain(shapes, target, free)
    elif numerics.deterministic and spec.placement.ranks == 1:
        gain = 1.0
    target = target.joined(reduction)
    results: dict[Literal["target", "draft"], TileResult] = {"target": target, "draft": draft}
    return TunedTiles(
        {"tuned": Tiles(target.table, draft.table), "runner_up": Tiles(target.runners_up, draft.runners_up)},
        gains=tuple(
            TileGain(model, each.shape, each.rows, each.default_seconds, each.tuned_seconds, each.speedup)
            for model, result in results.items()
            for each in result.gains
        ),
        nondeterministic_gain=gain,
        cached=any(each.cached for each in target.gains),
    )


def _on_device(opener: Opener, work: Callable[[Backend], Result]) -> Result:
    """Runs `work` on a thread of its own, since a claimed thread stays tied to its device."""

    def run() -> Result:
        with closing(opener()) as backend:
            backend.claim_thread()
            result = work(backend)
        gc.collect()
        torch.cuda.empty_cache()  # on any other thread, this could open GPU 0
        return result

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _has_order(shapes: ModelShapes, backend: Backend) -> bool:
    return any(map(backend.order_parameters, shapes.calls))


def _free_order_gain(shapes: ModelShapes, held: TileResult, free: TileResult) -> float | None:
    """Returns a verify's kernel time with the order of sums held, over its time with that order free."""
    calls = calls_per_pass(shapes)
    # Each is taken relative to the default tile, which was timed in turn with it.
    ratios = {(each.shape, each.rows): each.tuned_seconds / each.default_seconds for each in free.gains}
    both = [each for each in held.gains if (each.shape, each.rows) in ratios]
    if not both:
        return None
    freed = sum(
        calls[g.shape] * min(g.tuned_seconds, g.default_seconds * ratios[g.shape, g.rows]) for g in both
    )
    return sum(calls[g.shape] * g.tuned_seconds for g in both) / freed
