"""Every kernel against the reference: ragged operands with canaries, then a model's own shapes."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.numerics import Numerics
from ssd_kernels.operands import BatchLayout
from ssd_kernels.profiling import Check, check_case, check_ops, open_bench, sampling_cases
from ssd_kernels.profiling.checks import WRONG, relative_error
from ssd_kernels.profiling.inputs import CaseInputs
from ssd_kernels.reference import ReferenceBackend
from ssd_kernels.registry import open_backend
from ssd_kernels.settings import Column
from ssd_runtime.checkpoint.locate import read_config
from ssd_tune.selftest.result import Part, StageResult, pass_or_fail
from ssd_tune.selftest.scope import Scope

_SAMPLING_TOLERANCE = 1e-4
_SAMPLING_CASES = (
    *("constrain", "damp_top", "softmax", "reject", "sample", "masked_sampling", "mark_nonfinite"),
    *("top_tokens", "fork"),
)
_TOP_P_ROUNDING = 2e-6  # of an fp32 sum of probabilities


def parts(scope: Scope) -> list[Part]:
    ops = [partial(_ops, scope, numerics) for numerics in (scope.numerics, *scope.other_numerics)]
    return [*ops, partial(_whole_vocabulary, scope), partial(model_shapes, scope)]


def _ops(scope: Scope, numerics: Numerics) -> Iterator[StageResult]:
    with closing(open_backend(numerics, scope.device)) as backend:
        for check in check_ops(backend):
            yield check_error(f"{check.name}, {numerics.activations} activations", check)


def _whole_vocabulary(scope: Scope) -> Iterator[StageResult]:
    vocabulary = read_config(scope.small).vocabulary

    def result(name: str, error: float) -> StageResult:
        return check_error(f"{name} over {vocabulary:,} tokens", Check(name, error, _SAMPLING_TOLERANCE))

    with closing(scope.open(deterministic=False)) as backend:
        yield result("process_logits", process_logits_error(backend, vocabulary))
        for name in _SAMPLING_CASES:
            yield result(
                name, check_case(backend, partial(getattr(sampling_cases, name), vocabulary=vocabulary))
            )


class ShiftedTopP(ReferenceBackend):
    """The reference, with each top-p limit moved by `shift`."""

    def __init__(self, numerics: Numerics, shift: float) -> None:
        super().__init__(numerics)
        self._shift = shift

    def process_logits(
        self, logits: Tensor, layout: BatchLayout, settings: Tensor, history: Tensor, scores: Tensor
    ) -> None:
        settings = settings.clone()
        top_p = settings.view(torch.float32)[:, Column.TOP_P]
        top_p[top_p < 1] += self._shift
        super().process_logits(logits, layout, settings, history, scores)


def process_logits_error(backend: Backend, vocabulary: int) -> float:
    """Returns the error against the reference. A token at which the sum is top-p may stay or go."""
    tested = CaseInputs(backend, backend.buffer_type, seed=0)
    found, errors = torch.cat(sampling_cases.process_logits(tested, vocabulary)).cpu(), []
    for shift in (-_TOP_P_ROUNDING, 0, _TOP_P_ROUNDING):
        inputs = CaseInputs(ShiftedTopP(backend.numerics, shift), backend.buffer_type, seed=0)
        expected = torch.cat(sampling_cases.process_logits(inputs, vocabulary))
        errors.append(list(map(relative_error, found, expected)))
    return max(map(min, zip(*errors, strict=True))) if tested.canaries_alive() else WRONG


def model_shapes(scope: Scope) -> Iterator[StageResult]:
    with closing(scope.open(deterministic=False)) as backend:
        for shape in read_config(scope.small).shapes().calls:
            bench = open_bench(backend, shape, cold_bytes=1, context=1100)
            worst = max((bench.check(rows) for rows in (1, 8, 40, 130)), key=lambda check: check.error)
            yield check_error(f"{shape.key} at 1 to 130 rows", worst)
            if 1 in backend.tile_choices(shape).get("cublas", ()):
                check = bench.check(8, {**backend.default_tile(shape, 8), "cublas": 1})
                yield check_error(f"{shape.key} by cuBLAS", check)


def check_error(name: str, check: Check) -> StageResult:
    return pass_or_fail(name, check.ok, f"error {check.error:.1e}, allowed {check.tolerance:.0e}")
