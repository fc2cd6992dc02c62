"""Quantised weights on the cpu back end: every stored value, every size of group, and the extremes."""

import pytest
import torch

from ssd_kernels.cpu.panels import run_length
from ssd_kernels.formats import quantization_of
from ssd_kernels.processor import supported_sets
from ssd_kernels.quantized import Quantized
from ssd_kernels.tiles import LinearShape
from support.cpu_backends import cpu_backend, every_instruction_set
from support.products import any_bytes, apply_linear

INTEGERS = [
    *("int8", "int8-g32-bf16", "int8-g512-fp16", "int4", "int4-g128-fp16", "int4-g32-fp32-z"),
    *("int4-g1024-bf16-z", "int4-g32-fp16-z-a8", "int4-g64-fp16-z-a8", "int4-g128-bf16-z-a8"),
]


def apply(backend, matrix, x):
    shape = LinearShape(matrix.inputs, len(matrix.values), matrix.form.name)
    return apply_linear(backend, backend.pack(shape, matrix), x)


@pytest.mark.parametrize("name", INTEGERS)
def test_integer_products_are_exact_and_the_same_on_every_instruction_set(name):
    matrix = any_bytes(name, 37, 1099)
    level = 127 if matrix.form.int8_activations else 32767
    x = torch.randint(-level, level + 1, (7, 1099), generator=torch.Generator().manual_seed(0)).float()
    x[0], x[1], x[:, :: run_length(matrix.form)] = level, -level, level  # so that no run is rounded
    weights = matrix.widened(torch.float64)
    found = {each: apply(cpu_backend(each), matrix, x) for each in supported_sets()}
    for out in found.values():
        assert ((out - x.double() @ weights.T).abs() <= 3e-7 * (x.double().abs() @ weights.abs().T)).all()
    fused = [out for each, out in found.items() if each != "portable"]  # it has no fused multiply-add
    assert all(torch.equal(out, fused[0]) for out in fused)


@every_instruction_set
@pytest.mark.parametrize("activations", ["fp32", "bf16"])
def test_every_finite_fp8_value_is_widened_exactly(instructions, activations):
    values = torch.tensor([[byte for byte in range(256) if byte & 0x7F != 0x7F]], dtype=torch.uint8)
    matrix = Quantized(quantization_of("fp8"), 254, values, torch.ones(1, 1))
    out = apply(cpu_backend(instructions, activations=activations), matrix, torch.eye(254))
    assert torch.equal(out.T, values.view(torch.float8_e4m3fn).float())


@every_instruction_set
@pytest.mark.parametrize("name", [*INTEGERS, "fp8", "fp8-g128-bf16"])
def test_an_embedding_gives_back_each_row(instructions, name):
    backend, matrix, out = cpu_backend(instructions), any_bytes(name, 37, 1099), torch.empty(37, 1099)
    table = backend.pack(LinearShape(1099, 37, name), matrix)
    backend.embed(table, torch.arange(37, dtype=torch.int32), out)
    assert torch.equal(out, matrix.widened())


@every_instruction_set
@pytest.mark.parametrize("name", ["int8", "int4-g64-fp16-z-a8"])
def test_a_nan_or_an_infinity_spoils_its_own_row_and_no_other(instructions, name):
    x = torch.ones(4, 300)
    x[0, 299], x[1, 17], x[2] = torch.nan, -torch.inf, 0
    out = apply(cpu_backend(instructions), any_bytes(name, 5, 300), x)
    assert not out[:2].isfinite().any() and not out[2].any() and out[3].isfinite().all()


def test_a_matrix_in_another_format_is_refused():
    with pytest.raises(ValueError, match="is not linear/int4/64x5"):
        cpu_backend().pack(LinearShape(64, 5, "int4"), any_bytes("int8", 5, 64))
