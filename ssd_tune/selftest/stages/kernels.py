"""Every kernel against the reference: ragged operands with canaries, then a model's own shapes."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial

from ssd_kernels.backend import Backend
from ssd_kernels.profiling import Check, check_case, check_ops, open_bench, sampling_cases
from ssd_kernels.registry import open_backend
from ssd_kernels.tiles import Shape
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.models.config import ModelShapes
from ssd_tune.selftest.result import StageResult, pass_or_fail
from ssd_tune.selftest.scope import Scope

_SAMPLING_TOLERANCE = 1e-4
_SAMPLING_CASES = ("process_logits", "damp_top", "softmax", "reject", "sample", "mark_nonfinite", "fork")


def run(scope: Scope) -> Iterator[StageResult]:
    config = read_config(scope.small)
    for numerics in (scope.numerics, *scope.other_numerics):
        with closing(open_backend(numerics, scope.device)) as backend:
            for check in check_ops(backend):
                yield _check_error(f"{check.name}, {numerics.activations} activations", check)
    with closing(scope.open(deterministic=False)) as backend:
        for name in _SAMPLING_CASES:
            error = check_case(backend, partial(getattr(sampling_cases, name), vocabulary=config.vocabulary))
            check = Check(name, error, _SAMPLING_TOLERANCE)
            yield _check_error(f"{name} over {config.vocabulary:,} tokens", check)
        yield from _model_shapes(backend, config.shapes())


def _model_shapes(backend: Backend, shapes: ModelShapes) -> Iterator[StageResult]:
    used: list[Shape] = [shapes.attention, *shapes.linear_calls]
    for shape in used:
        bench = open_bench(backend, shape, cold_bytes=1, context=1100)
        worst = max((bench.check(rows) for rows in (1, 8, 40, 130)), key=lambda check: check.error)
        yield _check_error(f"{shape.key} at 1 to 130 rows", worst)
        if 1 in backend.tile_choices(shape).get("cublas", ()):
            check = bench.check(8, {**backend.default_tile(shape, 8), "cublas": 1})
            yield _check_error(f"{shape.key} by cuBLAS", check)


def _check_error(name: str, check: Check) -> StageResult:
    return pass_or_fail(name, check.ok, f"error {check.error:.1e}, allowed {check.tolerance:.0e}")
