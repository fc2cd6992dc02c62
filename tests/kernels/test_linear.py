"""Packing, embedding and linear: true to the reference, and the same bits however the work is cut."""

import itertools
from functools import partial

import pytest
import torch

from ssd_kernels.errors import InvalidTile
from ssd_kernels.profiling import check_case, layer_cases
from ssd_kernels.reference import ReferenceBackend
from ssd_kernels.tiles import LinearShape
from support.cpu_backends import cpu_backend, every_instruction_set
from support.products import apply_linear

every_format = pytest.mark.parametrize(
    ("form", "activations"),
    [
        ("fp32", "fp32"),
        ("bf16", "fp32"),
        ("bf16", "bf16"),
        ("fp16", "fp16"),
        ("int8", "fp32"),
        ("int8", "bf16"),
        ("fp8-g128-fp32", "bf16"),
        ("int4-g96-bf16", "fp32"),
        ("int4-g64-fp16-z-a8", "bf16"),
    ],
)


@every_instruction_set
@every_format
def test_ragged_sizes_match_the_reference(instructions, form, activations):
    backend = cpu_backend(instructions, activations=activations)
    sizes = [(1, 1, 9), (3, 5, 2), (33, 17, 7), (256, 64, 13), (257, 65, 4), (601, 130, 70)]
    for (inputs, outputs, rows), gated in itertools.product(sizes, (False, True)):
        shape = LinearShape(inputs, outputs, form, gated)
        case = partial(layer_cases.linear, shape=shape, rows=rows, bias=bool(rows % 2))
        assert check_case(backend, case) < (2e-2 if "-a8" in form else 2e-4 if "int" in form else 3e-6), shape
        assert gated or check_case(backend, partial(layer_cases.embed, shape=shape)) == 0, shape


@every_instruction_set
@every_format
@pytest.mark.parametrize("gated", [False, True])
def test_bits_depend_on_neither_rows_nor_tile_nor_threads(instructions, form, activations, gated):
    alone, team = (cpu_backend(instructions, activations=activations, threads=n) for n in (1, 5))
    shape, generator = LinearShape(600, 150, form, gated), torch.Generator().manual_seed(0)
    matrix = torch.randn(150 * (1 + gated), 600, generator=generator) / 25
    weight, x = alone.pack(shape, matrix), torch.randn(37, 600, generator=generator)
    expected = torch.cat([apply_linear(alone, weight, row[None]) for row in x])
    for rows in (2, 5, 12, 37):
        assert torch.equal(apply_linear(team, weight, x[-rows:]), expected[-rows:])
    choices, tried = team.tile_choices(shape), 0
    for rows, panels, depth in itertools.product(choices["rows"], choices["panels"], choices["depth"]):
        tile = {"rows": rows, "panels": panels, "depth": depth, "prefetch": choices["prefetch"][-rows % 3]}
        if team.tile_problem(shape, 37, tile) is None:
            tried += 1
            for count in (rows, 3 * rows + 1):
                assert torch.equal(apply_linear(team, weight, x[:count], tile), expected[:count]), tile
    assert tried >= 4


@every_instruction_set
@pytest.mark.parametrize("form", ["bf16", "fp16"])
def test_every_16_bit_value_and_every_tie_rounds_as_in_torch(instructions, form):
    backend, dtype = cpu_backend(instructions), {"bf16": torch.bfloat16, "fp16": torch.float16}[form]
    stored = torch.arange(-(2**15), 2**15).short().view(dtype)
    exact = stored.double()
    between = torch.cat([exact + share * (exact.roll(-1) - exact) for share in (0.49, 0.5, 0.51)]).float()
    for values in (stored, between, torch.tensor([65519.0, 65520.0, 1e9, -3.4e38, 1e-8, 3e-8])):
        table = backend.pack(LinearShape(len(values), 1, form), values[None])
        out = torch.empty(1, len(values))
        backend.embed(table, torch.zeros(1, dtype=torch.int32), out)
        torch.testing.assert_close(out[0], values.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@every_instruction_set
def test_int8_sums_do_not_overflow_and_an_outlier_spoils_only_its_neighbours(instructions):
    backend, shape = cpu_backend(instructions), LinearShape(4096, 2, "int8")
    matrix, x = torch.ones(2, 4096), torch.ones(2, 4096)
    matrix[1, :256], x[1, 0] = 0, 1e6
    out = apply_linear(backend, backend.pack(shape, matrix), x)
    assert out[0].tolist() == pytest.approx([4096, 3840], rel=1e-5)
    assert out[1, 1] == pytest.approx(3840, rel=1e-5)
    assert not apply_linear(backend, backend.pack(shape, matrix), torch.zeros(1, 4096)).any()


def test_a_gate_of_any_size_stays_finite():
    backend, shape = cpu_backend(), LinearShape(1, 1, "fp32", gated=True)
    x = torch.tensor([[-1e4], [-88.5], [-20.0], [0.0], [20.0], [1e4]])
    expected = torch.nn.functional.silu(x) * x
    torch.testing.assert_close(apply_linear(backend, backend.pack(shape, torch.ones(2, 1)), x), expected)


def test_any_view_of_a_matrix_can_be_packed():
    backend, shape = cpu_backend(), LinearShape(20, 30, "fp32")
    reference, x, wide = ReferenceBackend(backend.numerics), torch.randn(2, 20), torch.randn(60, 60)
    for matrix in (wide[:30, 40:], wide[:20, :30].T, wide[::2, ::3].double(), wide.half()[30:, :20]):
        expected = apply_linear(reference, reference.pack(shape, matrix), x)
        torch.testing.assert_close(
            apply_linear(backend, backend.pack(shape, matrix), x), expected, rtol=0, atol=1e-4
        )


def test_wrong_tiles_and_operands_are_refused():
    backend, shape = cpu_backend(), LinearShape(8, 8, "fp32")
    weight, tile = backend.pack(shape, torch.ones(8, 8)), backend.default_tile(shape, 1)
    largest = {name: values[-1] for name, values in backend.tile_choices(shape).items()}
    if backend.instructions.name.startswith("avx2"):  # four panels take turns there, if they hold floats
        assert "registers" in backend.tile_problem(LinearShape(8, 8, "int8"), 1, largest)
        largest["panels"] = 2
    for wrong in ({**tile, "rows": 99}, {"rows": 1}, largest):
        with pytest.raises(InvalidTile, match="linear/fp32/8x8"):
            apply_linear(backend, weight, torch.ones(1, 8), wrong)
    for x in (torch.ones(1, 7), torch.ones(1, 8).double(), torch.ones(1, 16)[:, ::2]):
        with pytest.raises(ValueError, match="expected fp32 rows"):
            apply_linear(backend, weight, x)
    with pytest.raises(ValueError, match="is not linear/fp32/8x8"):
        backend.pack(shape, torch.ones(7, 8))
