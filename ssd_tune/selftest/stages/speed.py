"""Each step's share of the memory bandwidth measured here, and each kernel beside torch's. Default tiles."""

import gc
import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

import torch

from ssd_kernels.backend import Backend
from ssd_kernels.operands import BatchLayout
from ssd_kernels.profiling import open_bench, read_bandwidth
from ssd_kernels.profiling.timing import uncached_bytes
from ssd_kernels.tiles import ExpertsShape, LinearShape, Shape
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.policy import Strategy
from ssd_runtime.spec import EngineSpec, ModelSource, Options
from ssd_runtime.speculation.draft_model.runner import LocalDraft, load_draft
from ssd_runtime.speculation.draft_model.wire import Query
from ssd_runtime.steps.target import TargetRunner
from ssd_runtime.timeline import TimelineRecorder
from ssd_tune.selftest.baselines import Baselines
from ssd_tune.selftest.result import Part, StageResult
from ssd_tune.selftest.scope import Scope
from ssd_tune.selftest.timing import PREFILL_ROWS, TIMED_CAPACITY, median_seconds, segment

_CONTEXT = 512
_KERNEL_ROWS = (1, 16, 32, PREFILL_ROWS)
_EXPERT_ROWS = (1, 8, 32, PREFILL_ROWS)
_WINDOW, _LONG_CONTEXT = 1024, 8192
_ROUTED_LAYERS = 48
_AR_SHARE, _VERIFY_ROWS, _VERIFY_RATIO = 0.8, 16, 1.1  # the goals, at an 8B's shapes
_SD = Strategy("sd", draft_length=_VERIFY_ROWS - 1)
_SSD = Strategy("ssd", draft_length=7, fan_out_budget=24)
_HEADROOM = 4 << 30  # for the KV pool, the buffers and the graphs


def parts(scope: Scope) -> list[Part]:
    return [partial(part, scope) for part in (_steps, _kernels, _formats, _experts, _window)]


def _steps(scope: Scope) -> Iterator[StageResult]:
    with closing(scope.open()) as backend:
        bandwidth = read_bandwidth(backend, nbytes=scope.cold_bytes)
    source = scope.device if scope.on_gpu else "one core, from cache"
    yield StageResult("read bandwidth", "info", f"{bandwidth / 1e9:.0f} GB/s on {source}")
    yield from _target_steps(scope, bandwidth)
    yield from _draft_steps(scope, bandwidth)


def _kernels(scope: Scope) -> Iterator[StageResult]:
    shapes = read_config(scope.timed_target).shapes()
    used: list[Shape] = [*shapes.linear_calls, shapes.attention]
    with closing(scope.open()) as backend:
        bandwidth = read_bandwidth(backend, nbytes=scope.cold_bytes)
        baselines = Baselines(backend, scope.cold_bytes)
        for shape in used:
            bench = open_bench(backend, shape, cold_bytes=scope.cold_bytes, context=PREFILL_ROWS)
            for rows in _KERNEL_ROWS:
                ours = bench.seconds(rows)
                if isinstance(shape, LinearShape):
                    theirs, name = baselines.product(shape, rows), "cuBLAS" if scope.on_gpu else "torch.mm"
                else:
                    theirs, name = baselines.attention(shape, rows, PREFILL_ROWS)
                detail = (
                    f"{ours * 1e6:.1f} µs, {bench.bytes_read(rows) / ours / bandwidth:.0%} of bandwidth; "
                )
                detail += f"{name} {theirs * 1e6:.1f} µs; ours takes {ours / theirs:.2f}x"
                yield StageResult(f"{shape.key} at {rows} rows", "info", detail)


def _formats(scope: Scope) -> Iterator[StageResult]:
    """Times a layer's largest product in each quantised format, beside our own with float weights."""
    floats = read_config(scope.timed_target).shapes().layer["gate_up"]
    with closing(scope.open()) as backend:
        bandwidth = read_bandwidth(backend, nbytes=scope.cold_bytes)

        def seconds(shape: LinearShape) -> list[float]:
            return list(map(open_bench(backend, shape, cold_bytes=scope.cold_bytes).seconds, _KERNEL_ROWS))

        baseline = seconds(floats)
        for shape in (replace(floats, format=form) for form in scope.formats):
            for rows, ours, plain in zip(_KERNEL_ROWS, seconds(shape), baseline, strict=True):
                detail = f"{ours * 1e6:.1f} µs, {shape.nbytes / ours / bandwidth:.0%} of bandwidth; "
                detail += f"{ours / plain:.2f}x the time of {floats.format}"
                yield StageResult(f"{shape.key} at {rows} rows", "info", detail)


def _experts(scope: Scope) -> Iterator[StageResult]:
    with closing(scope.open()) as backend:
        bandwidth = read_bandwidth(backend, nbytes=scope.cold_bytes)
        for gate_up in scope.timed_experts:
            down = replace(gate_up, inputs=gate_up.outputs, outputs=gate_up.inputs, gated=False)
            benches = [open_bench(backend, shape, cold_bytes=scope.cold_bytes) for shape in (gate_up, down)]
            for rows in _EXPERT_ROWS:
                first, second = (bench.seconds(rows) for bench in benches)
                share = sum(bench.bytes_read(rows) for bench in benches) / (first + second) / bandwidth
                detail = f"{first * 1e6:.1f} µs and {second * 1e6:.1f} µs down, {share:.0%} of bandwidth; "
                detail += f"routing and the sum {_routing_seconds(backend, down, rows) * 1e6:.1f} µs"
                yield StageResult(f"{gate_up.key} at {rows} rows", "info", detail)


def _routing_seconds(backend: Backend, down: ExpertsShape, rows: int) -> float:
    logits = backend.zeros((rows, down.experts), torch.float32).normal_()
    products, out = (backend.zeros((rows * each, down.outputs), torch.float32) for each in (down.active, 1))
    positions = backend.zeros((rows,), torch.int32)
    layout = BatchLayout(rows, positions, positions[:1, None], TIMED_CAPACITY.page_size)
    routing = backend.empty_routing(rows, down.experts, down.active)

    def layers() -> None:
        for _ in range(_ROUTED_LAYERS):
            backend.route(logits, layout, routing)
            backend.sum_experts(products, routing, out)

    return median_seconds(backend, backend.capture(layers), rounds=5)[0] / _ROUTED_LAYERS


def _window(scope: Scope) -> Iterator[StageResult]:
    """Times a window at the end of a long context, beside a context as short as the window."""
    whole = read_config(scope.timed_target).shapes().attention
    windowed = replace(whole, window=_WINDOW)
    with closing(scope.open()) as backend:
        # A bench's copies hold `cold_bytes` of windows, and each lies in a whole context.
        cold = (scope.cold_bytes or uncached_bytes(backend)) * _WINDOW // _LONG_CONTEXT
        long, short = (
            open_bench(backend, shape, cold_bytes=cold, context=context)
            for shape, context in ((windowed, _LONG_CONTEXT), (whole, _WINDOW))
        )
        for rows in (1, _VERIFY_ROWS):
            ours, plain = long.seconds(rows), short.seconds(rows)
            detail = f"{ours * 1e6:.1f} µs; {ours / plain:.2f}x the time of {_WINDOW:,} keys with no window"
            yield StageResult(f"{windowed.key} at {rows} rows and {_LONG_CONTEXT:,} keys", "info", detail)


def _spec(scope: Scope, target: ModelSource, strategy: Strategy) -> EngineSpec:
    return replace(scope.spec(target, scope.timed_draft, strategy), capacity=TIMED_CAPACITY)


def _fitted(scope: Scope) -> ModelSource:
    """Returns the timed target, with as many of its layers as the free memory holds."""
    target = scope.timed_target
    if not scope.on_gpu:
        return target
    torch.cuda.empty_cache()
    shapes, free = read_config(target).shapes(), torch.cuda.mem_get_info(scope.device)[0]
    layers = shapes.layers
    while (
        layers > 1 and replace(shapes, per_layer=shapes.per_layer[:layers]).weight_bytes + _HEADROOM >= free
    ):
        layers -= 1
    if layers == shapes.layers:
        return target
    config = json.loads(target.config_json or "") | {"num_hidden_layers": layers}
    return ModelSource(f"{target.name}-{layers}-layers", weights="random", config_json=json.dumps(config))


def _pass_bytes(source: ModelSource, scope: Scope) -> int:
    shapes = read_config(source).shapes()
    return shapes.streamed_bytes + _CONTEXT * shapes.kv_bytes_per_token(scope.numerics.kv)


def _timing(name: str, seconds: float, nbytes: int, bandwidth: float) -> StageResult:
    share = nbytes / seconds / bandwidth
    return StageResult(name, "info", f"{seconds * 1e3:.2f} ms, {share:.0%} of bandwidth")


def _target_steps(scope: Scope, bandwidth: float) -> Iterator[StageResult]:
    source = _fitted(scope)
    target = TargetRunner(_spec(scope, source, _SD), scope.binding.ranks[0], Options())
    with closing(target.backend):
        target.prefill(segment(0, _CONTEXT))
        one, many = median_seconds(
            target.backend,
            partial(target.verify, [segment(_CONTEXT, 1)], Strategy("ar"), {}),
            partial(target.verify, [segment(_CONTEXT, _VERIFY_ROWS)], _SD, {}),
        )
        nbytes = _pass_bytes(source, scope)
        yield _timing(f"{source.name} AR step", one, nbytes, bandwidth)
        yield _timing(f"{source.name} verify of {_VERIFY_ROWS} rows", many, nbytes, bandwidth)
        share = nbytes / one / bandwidth
        ratio = many / one
        judged = scope.on_gpu and source == scope.timed_target
        yield goal(f"AR at {_AR_SHARE:.0%} of bandwidth", f"{share:.1%}", share >= _AR_SHARE, judged)
        name = f"{_VERIFY_ROWS} rows at most {_VERIFY_RATIO}x one row"
        yield goal(name, f"{ratio:.3f}x", ratio <= _VERIFY_RATIO, judged)
        [chunk] = median_seconds(target.backend, partial(target.prefill, segment(0, PREFILL_ROWS)), rounds=5)
        detail = f"{chunk * 1e3:.2f} ms, {PREFILL_ROWS / chunk:,.0f} tok/s"
        yield StageResult(f"{source.name} prefill of {PREFILL_ROWS} rows", "info", detail)


def goal(name: str, value: str, met: bool, judged: bool) -> StageResult:
    if not judged:
        return StageResult(f"goal: {name}", "info", f"{value}; it applies only to a whole 8B on a GPU")
    return StageResult(f"goal: {name}", "pass" if met else "info", f"{value}; {'met' if met else 'MISSED'}")


def _draft_steps(scope: Scope, bandwidth: float) -> Iterator[StageResult]:
    spec = _spec(scope, scope.timed_target, _SSD)
    gc.collect()  # the target's steps are in reference cycles, and hold its weights
    with closing(scope.open(deterministic=False)) as backend:
        draft = LocalDraft(load_draft(spec, backend), spec, TimelineRecorder())
        queries = [Query(0, segment(_CONTEXT, 1))]
        draft.prefill(segment(0, _CONTEXT))
        sent = draft.draft(queries, _SSD)
        chain, branches = median_seconds(
            backend, partial(draft.draft, queries, _SSD), partial(draft.look_ahead, queries, sent, _SSD)
        )
    name, nbytes, length = scope.timed_draft.name, _pass_bytes(scope.timed_draft, scope), _SSD.draft_length
    yield _timing(f"{name} chain of {length} tokens", chain, length * nbytes, bandwidth)
    yield _timing(f"{name} round of {_SSD.branches} branches", branches, (length + 1) * nbytes, bandwidth)
