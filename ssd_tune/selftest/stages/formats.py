"""Quantised weights at a model's shapes: each format's results and bits, its rounding, and a whole model."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

import torch

from ssd_kernels.backend import Backend
from ssd_kernels.formats import ROUNDED
from ssd_kernels.numerics import WeightFormat
from ssd_kernels.profiling import open_bench
from ssd_kernels.profiling.inputs import CaseInputs
from ssd_kernels.reference import ReferenceBackend
from ssd_kernels.tiles import LinearShape
from ssd_runtime.checkpoint.locate import read_config
from ssd_tune.selftest.result import Part, StageResult, pass_or_fail
from ssd_tune.selftest.scope import Scope
from ssd_tune.selftest.stages.bits import batches
from ssd_tune.selftest.stages.kernels import check_error
from ssd_tune.selftest.tile_sets import free_tiles

_ROUNDING_RATIO = 1.01  # near-ties may go either way


def parts(scope: Scope) -> list[Part]:
    rounded = replace(scope, small=replace(scope.small, quantize="int4"))
    products = [partial(_product, scope, form) for form in scope.formats]
    return [partial(_tiles, scope), partial(batches, rounded), partial(_rounding, scope), *products]


def _product(scope: Scope, form: WeightFormat) -> Iterator[StageResult]:
    """Checks a product in this format against the reference, and that its bits are one row's."""
    shape = replace(read_config(scope.small).shapes().layer["qkv"], format=form)
    with closing(scope.open()) as backend:
        bench = open_bench(backend, shape, cold_bytes=1)
        worst = max(map(bench.check, scope.tile_rows), key=lambda check: check.error)
    yield check_error(f"{shape.key} at 1 to {max(scope.tile_rows)} rows", worst)


def _tiles(scope: Scope) -> Iterator[StageResult]:
    shape = replace(read_config(scope.small).shapes().layer["output"], format=ROUNDED["int4"])
    with closing(scope.open()) as backend:
        bench, rows, count = open_bench(backend, shape, cold_bytes=1), max(scope.tile_rows), 0
        for tile in free_tiles(backend, shape, rows):
            if (check := bench.check(rows, tile)).ok:
                count += 1
            else:
                yield check_error(f"{shape.key} under {tile}", check)
    yield pass_or_fail(f"{shape.key} under other tiles", count > 0, f"{count} tiles keep the bits")


def _rounding(scope: Scope) -> Iterator[StageResult]:
    with closing(scope.open()) as backend:
        reference = ReferenceBackend(backend.numerics)
        for form in ROUNDED.values():
            ratio = _rounding_error(backend, form) / _rounding_error(reference, form)
            detail = f"{ratio:.3f} times the reference's error"
            yield pass_or_fail(f"rounding to {form}", ratio <= _ROUNDING_RATIO, detail)


def _rounding_error(backend: Backend, form: WeightFormat) -> float:
    """Lets the back end round a matrix, and reads every row back."""
    inputs, shape = CaseInputs(backend, backend.buffer_type, seed=0), LinearShape(336, 208, form)
    floats, out = inputs.normal(shape.outputs, shape.inputs), inputs.matrix(shape.outputs, shape.inputs)
    backend.embed(backend.pack(shape, floats), inputs.place(torch.arange(len(out), dtype=torch.int32)), out)
    return float((out.cpu() - floats).norm())
