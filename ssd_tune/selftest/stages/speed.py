"""Each step's and each kernel's share of the memory bandwidth measured here, with default tiles."""

import json
import statistics
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

import torch

from ssd_kernels.backend import Backend
from ssd_kernels.profiling import open_bench, read_bandwidth
from ssd_kernels.profiling.timing import time_step
from ssd_kernels.settings import pack_settings
from ssd_kernels.tiles import Shape
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.policy import Strategy
from ssd_runtime.spec import EngineSpec, ModelSource, Options
from ssd_runtime.speculation.draft_model.runner import LocalDraft, load_draft
from ssd_runtime.speculation.draft_model.wire import Query
from ssd_runtime.steps.segment import Segment
from ssd_runtime.steps.target import TargetRunner
from ssd_runtime.timeline import TimelineRecorder
from ssd_tune.measure import alternate
from ssd_tune.selftest.result import StageResult
from ssd_tune.selftest.scope import CAPACITY, Scope

_CONTEXT = 512
_SSD = Strategy("ssd", draft_length=7, fan_out_budget=24)
_AR_SHARE, _VERIFY_RATIO = 0.8, 1.1  # the targets for an H100 at 8B shapes
_HEADROOM = 6 << 30  # for the draft, the KV pools and the graphs


def run(scope: Scope) -> Iterator[StageResult]:
    with closing(scope.open()) as backend:
        bandwidth = read_bandwidth(backend, nbytes=scope.cold_bytes)
        name = torch.cuda.get_device_name(scope.device) if scope.on_gpu else "one core, from cache"
        yield StageResult("read bandwidth", "info", f"{bandwidth / 1e9:.0f} GB/s on {name}")
        yield from _kernels(scope, backend, bandwidth)
    spec = scope.spec(_fitted(scope), scope.timed_draft, _SSD)
    spec = replace(spec, capacity=replace(CAPACITY, max_batch=1))
    has_goals = "H100" in name and spec.target == scope.timed_target
    yield from _target_steps(scope, spec, bandwidth, has_goals)
    yield from _draft_steps(scope, spec, bandwidth)


def _kernels(scope: Scope, backend: Backend, bandwidth: float) -> Iterator[StageResult]:
    shapes = read_config(scope.timed_target).shapes()
    used: list[Shape] = [*shapes.linear_calls, shapes.attention]
    for shape in used:
        bench = open_bench(backend, shape, cold_bytes=scope.cold_bytes, context=_CONTEXT)
        one, eight = bench.seconds(1), bench.seconds(8)
        share = bench.nbytes / one / bandwidth
        detail = f"{one * 1e6:.1f} µs, {share:.0%} of bandwidth; 8 rows take {eight / one:.2f}x"
        yield StageResult(shape.key, "info", detail)


def _fitted(scope: Scope) -> ModelSource:
    """Returns the timed target, with as many of its layers as the free memory holds."""
    target = scope.timed_target
    if not scope.on_gpu:
        return target
    torch.cuda.empty_cache()
    shapes, free = read_config(target).shapes(), torch.cuda.mem_get_info(scope.device)[0]
    layers = shapes.layers
    while layers > 1 and replace(shapes, layers=layers).weight_bytes + _HEADROOM >= free:
        layers -= 1
    if layers == shapes.layers:
        return target
    config = json.loads(target.config_json or "") | {"num_hidden_layers": layers}
    return ModelSource(f"{target.name}-{layers}-layers", weights="random", config_json=json.dumps(config))


def _segment(start: int, count: int) -> Segment:
    table = range(CAPACITY.max_context // CAPACITY.page_size)
    tokens = [1 + position % 400 for position in range(start, start + count)]
    return Segment(tokens, start, table, pack_settings())


def _fill_context(prefill: Callable[[Segment], object]) -> None:
    for start in range(0, _CONTEXT, CAPACITY.prefill_chunk):
        prefill(_segment(start, CAPACITY.prefill_chunk))


def _medians(backend: Backend, *steps: Callable[[], object]) -> list[float]:
    """Returns each step's median wall time, with its copies to and from the device. The steps alternate."""

    def timed(step: Callable[[], object], _round: int) -> float:
        return time_step(backend, step)

    timings = alternate({index: partial(timed, step) for index, step in enumerate(steps)}, rounds=31)
    return [statistics.median(seconds) for seconds in timings.values()]


def _pass_bytes(source: ModelSource, scope: Scope) -> int:
    shapes = read_config(source).shapes()
    return shapes.streamed_bytes + _CONTEXT * shapes.kv_bytes_per_token(scope.numerics.kv)


def _timing(name: str, seconds: float, nbytes: int, bandwidth: float) -> StageResult:
    share = nbytes / seconds / bandwidth
    return StageResult(name, "info", f"{seconds * 1e3:.2f} ms, {share:.0%} of bandwidth")


def _target_steps(scope: Scope, spec: EngineSpec, bandwidth: float, has_goals: bool) -> Iterator[StageResult]:
    target, nbytes = TargetRunner(spec, scope.binding.ranks[0], Options()), _pass_bytes(spec.target, scope)
    with closing(target.backend):
        _fill_context(target.prefill)
        one, eight, chunk = _medians(
            target.backend,
            partial(target.verify, [_segment(_CONTEXT, 1)], Strategy("ar"), {}),
            partial(target.verify, [_segment(_CONTEXT, 8)], _SSD, {}),
            partial(target.prefill, _segment(_CONTEXT, CAPACITY.prefill_chunk)),
        )
    for step, seconds in (("AR step", one), ("verify of 8 rows", eight), ("prefill of 128 rows", chunk)):
        yield _timing(f"{spec.target.name} {step}", seconds, nbytes, bandwidth)
    share = nbytes / one / bandwidth
    for name, met, value in (
        (f"AR at {_AR_SHARE:.0%} of bandwidth", share >= _AR_SHARE, f"{share:.1%}"),
        (f"8 rows at most {_VERIFY_RATIO}x one row", eight <= _VERIFY_RATIO * one, f"{eight / one:.3f}x"),
    ):
        if not has_goals:
            yield StageResult(f"target: {name}", "info", f"{value}; it applies to 8B shapes on an H100 only")
        elif met:
            yield StageResult(f"target: {name}", "pass", f"{value}; met")
        else:
            yield StageResult(f"target: {name}", "info", f"{value}; MISSED")


def _draft_steps(scope: Scope, spec: EngineSpec, bandwidth: float) -> Iterator[StageResult]:
    with closing(scope.open(deterministic=False)) as backend:
        draft = LocalDraft(load_draft(spec, backend), spec, TimelineRecorder())
        queries = [Query(0, _segment(_CONTEXT, 1))]
        _fill_context(draft.prefill)
        sent = draft.draft(queries, _SSD)
        chain, branches = _medians(
            backend, partial(draft.draft, queries, _SSD), partial(draft.look_ahead, queries, sent, _SSD)
        )
    name, nbytes, length = scope.timed_draft.name, _pass_bytes(scope.timed_draft, scope), _SSD.draft_length
    yield _timing(f"{name} chain of {length} tokens", chain, length * nbytes, bandwidth)
    yield _timing(f"{name} round of {_SSD.branches} branches", branches, (length + 1) * nbytes, bandwidth)
