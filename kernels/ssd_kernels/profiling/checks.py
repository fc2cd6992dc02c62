"""Compares a back end's results with the reference's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.formats import ROUNDED
from ssd_kernels.numerics import WeightFormat
from ssd_kernels.operands import TORCH_TYPES
from ssd_kernels.profiling import layer_cases as layers
from ssd_kernels.profiling import sampling_cases as sampling
from ssd_kernels.profiling.inputs import CaseInputs, Paths
from ssd_kernels.reference import ReferenceBackend
from ssd_kernels.tiles import AttentionShape, ExpertsShape, LinearShape, Shape

Case = Callable[[CaseInputs], Sequence[Tensor]]

WRONG = 1.0
"""The error of a result that is not merely imprecise: a wrong token, a NaN, a write out of bounds."""

_STORED = ("int8", "fp8", "fp8-g128-fp32", "int4-g128-bf16", "int4-g128-fp16-z")
QUANTISED_FORMATS: tuple[WeightFormat, ...] = tuple(dict.fromkeys((*_STORED, *ROUNDED.values())))
"""The formats of common checkpoints (W8A8, FP8, block FP8, W4A16 and AWQ), and of rounding at load."""

_TOLERANCES = {
    torch.float32: 1e-4,
    torch.float16: 3e-3,
    torch.bfloat16: 2e-2,
    torch.int16: 1e-3,
    torch.int8: 2e-2,
}
_VOCABULARY = 1003


@dataclass(frozen=True)
class Check:
    name: str
    error: float
    """The largest difference, as a share of the reference's largest value."""
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


def relative_error(found: Tensor, expected: Tensor) -> float:
    found = found.to(expected.device)
    if not expected.is_floating_point():
        return 0.0 if torch.equal(found, expected) else WRONG
    found, expected = found.float(), expected.float()
    gaps = torch.where(found == expected, 0, (found - expected).abs())
    error = float(gaps.max() / expected.nan_to_num(0, 0, 0).abs().max().clamp_min(1e-30))
    return error if error < WRONG else WRONG


def tolerance_for(backend: Backend, shape: Shape | None = None) -> float:
    """Returns the error allowed by the coarsest type that the op's values pass through."""
    types, has_integer_products = [backend.buffer_type], backend.numerics.backend == "cpu"
    if isinstance(shape, AttentionShape):
        types.append(TORCH_TYPES[backend.numerics.kv])
    elif has_integer_products and shape and (form := shape.quantization) and form.values != "fp8":
        types.append(torch.int8 if form.int8_activations else torch.int16)
    return max(_TOLERANCES[dtype] for dtype in types)


def check_case(backend: Backend, case: Case, seed: int = 0) -> float:
    tested = CaseInputs(backend, backend.buffer_type, seed)
    found = case(tested)
    expected = case(CaseInputs(ReferenceBackend(backend.numerics), backend.buffer_type, seed))
    errors = [relative_error(*pair) for pair in zip(found, expected, strict=True)]
    return max(errors) if tested.canaries_alive() else WRONG


def _on_a_tree(case: Callable[..., Sequence[Tensor]]) -> Case:
    return partial(case, positions=layers.PACKED, paths="tree")


def check_ops(backend: Backend, formats: Sequence[WeightFormat] | None = None, seed: int = 0) -> list[Check]:
    """Checks every op on small ragged operands, by default with float weights and each quantised format."""
    checks: list[Check] = []

    def add(name: str, tolerance: float, *cases: Case) -> None:
        checks.append(Check(name, max(check_case(backend, case, seed) for case in cases), tolerance))

    exact = _TOLERANCES[torch.float32]
    for form in formats or (backend.numerics.activations, *QUANTISED_FORMATS):
        # The sizes fill no tile, but are aligned as a model's are: a GPU's unaligned loads would spill.
        plain, gated = LinearShape(336, 208, form), LinearShape(336, 72, form, gated=True)
        add(f"embed {form}", exact, partial(layers.embed, shape=plain, scale=12.5))
        add(
            f"linear {form}",
            tolerance_for(backend, plain),
            partial(layers.linear, shape=plain, rows=1),
            partial(layers.linear, shape=plain, rows=19, bias=True),
            partial(layers.linear, shape=gated, rows=5),
        )
        down, gate_up = (ExpertsShape(336, 72, form, each, experts=7, active=3) for each in (False, True))
        products = (partial(layers.expert_linear, shape=each) for each in (down, gate_up))
        add(f"expert_linear {form}", tolerance_for(backend, plain), *products)
    gelu = LinearShape(336, 72, backend.numerics.activations, gated=True, activation="gelu")
    add("linear with GELU", tolerance_for(backend), partial(layers.linear, shape=gelu, rows=5))
    few, many = partial(layers.route, experts=7, active=3), partial(layers.route, experts=128, active=8)
    add("route", exact, few, partial(many, normalise=False))
    add("sum_experts", exact, partial(layers.sum_experts, hidden=200, active=3))
    norm = partial(layers.add_rms_norm, hidden=200)
    norms = partial(norm, parts=1, first=True), partial(norm, parts=3), partial(norm, parts=3, post_norm=True)
    add("add_rms_norm", tolerance_for(backend), *norms)
    heads = AttentionShape(6, 2, 64)
    rope, attention = partial(layers.rope_write, shape=heads), partial(layers.attention, shape=heads)
    fused, kv = partial(rope, hidden=520), tolerance_for(backend, heads)
    add("rope_write", kv, rope, partial(rope, norm=True, paths="branches"), _on_a_tree(rope))
    add("linear_rope", kv, fused, partial(fused, paths="branches"), _on_a_tree(fused))
    add("attention", kv, attention, partial(attention, offset=2, paths="branches"), _on_a_tree(attention))
    narrow, wide = (partial(attention, shape=replace(heads, window=each)) for each in (2, 45))
    add("attention in a window", kv, wide, partial(wide, offset=2, paths="branches"), _on_a_tree(narrow))
    add("copy_slots", 0, partial(layers.copy_slots, head_dim=heads.head_dim))

    add("record_tokens", exact, *(partial(sampling.record_tokens, paths=paths) for paths in get_args(Paths)))
    add("constrain", 0, partial(sampling.constrain, vocabulary=_VOCABULARY))
    for op in (sampling.process_logits, sampling.damp_top, sampling.reject, sampling.sample):
        add(
            op.__name__, exact, *(partial(op, vocabulary=_VOCABULARY, paths=each) for each in get_args(Paths))
        )
    add("masked_sampling", exact, partial(sampling.masked_sampling, vocabulary=_VOCABULARY, paths="tree"))
    add("softmax", exact, partial(sampling.softmax, vocabulary=_VOCABULARY))
    add("mark_nonfinite", exact, partial(sampling.mark_nonfinite, vocabulary=_VOCABULARY))
    top, fork = (partial(op, vocabulary=_VOCABULARY) for op in (sampling.top_tokens, sampling.fork))
    add("top_tokens", exact, partial(top, count=1), partial(top, count=5))
    add("fork", exact, fork, partial(fork, counts=(4, 0, 3)))
    return checks
