"""The other stages' checks on a mixture of experts, and on Gemma 3 with its windows, GELU and extra norms."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from ssd_kernels.tiles import AttentionShape, ExpertsShape, Shape
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.spec import ModelSource
from ssd_tune.selftest.result import Part, StageResult
from ssd_tune.selftest.scope import Scope
from ssd_tune.selftest.stages import bits, kernels, replay


def parts(scope: Scope) -> list[Part]:
    models = scope.experts, scope.windowed
    checks = kernels.model_shapes, bits.batches, bits.fast_paths, replay.against_eager
    runs: list[tuple[ModelSource, Callable[[Scope], Iterator[StageResult]]]] = [
        (model, partial(bits.tiles, shape=shape))
        for model in models
        for shape in read_config(model).shapes().calls
        if _has_own_kernel(shape)
    ]
    runs += [(model, check) for model in models for check in checks]
    runs += [(replace(scope.experts, quantize="int4"), bits.batches)]
    return [partial(_named, model, partial(run, replace(scope, small=model))) for model, run in runs]


def _has_own_kernel(shape: Shape) -> bool:
    return shape.window > 0 if isinstance(shape, AttentionShape) else isinstance(shape, ExpertsShape)


def _named(model: ModelSource, part: Part) -> Iterator[StageResult]:
    name = " in ".join(filter(None, (model.name.rpartition("/")[2], model.quantize)))
    return (result._replace(name=f"{name}: {result.name}") for result in part())
