"""The NEON kernels, cross-compiled with the product's flags and run under qemu."""

import itertools
import re
import subprocess

import pytest
import torch

from ssd_kernels.cpu.builds import linear_build
from ssd_kernels.formats import ROUNDED, quantization_of
from ssd_kernels.numerics import Numerics
from ssd_kernels.processor import supported_sets
from ssd_kernels.profiling import QUANTISED_FORMATS, check_ops
from ssd_kernels.tiles import LinearShape
from support.arm import ARM_SETS, Toolchain, arm_backend
from support.cpu_backends import cpu_backend
from support.products import any_bytes, apply_linear

FORMATS = ("fp32", "bf16", "fp16", *QUANTISED_FORMATS)
# The dot product changes only the products with int8 activations.
PRODUCTS = [*(("neon", form) for form in FORMATS), ("neon_dotprod", ROUNDED["int4"])]


@pytest.fixture(scope="module")
def toolchain(system_program, tmp_path_factory):
    programs = map(system_program, ("aarch64-linux-gnu-gcc", "qemu-aarch64"))
    return Toolchain(*programs, tmp_path_factory.mktemp("arm"))


@pytest.mark.parametrize(
    ("name", "kv", "formats"), [("neon", "fp16", FORMATS), ("neon_dotprod", "bf16", [ROUNDED["int4"]])]
)
def test_every_op_matches_the_reference(toolchain, name, kv, formats):
    with arm_backend(toolchain, name, Numerics("cpu", "fp32", kv)) as backend:
        assert [check for check in check_ops(backend, formats) if not check.ok] == []


@pytest.mark.skipif(len(supported_sets()) < 2, reason="this processor's kernels do not fuse multiply and add")
@pytest.mark.parametrize(("name", "form"), PRODUCTS)
def test_a_product_has_this_processors_bits_whatever_the_rows_and_tile(toolchain, name, form):
    shape, generator = LinearShape(600, 70, form), torch.Generator().manual_seed(0)
    x, matrix = torch.randn(13, 600, generator=generator), torch.randn(70, 600, generator=generator)
    if quantization_of(form):
        matrix = any_bytes(form, 70, 600)
    x[0], x[1] = 1, -1  # the largest integer sums
    native = cpu_backend(threads=1)
    expected = apply_linear(native, native.pack(shape, matrix), x)
    with arm_backend(toolchain, name, native.numerics) as backend:
        weight, choices = backend.pack(shape, matrix), backend.tile_choices(shape)
        for rows, panels in itertools.product(choices["rows"], choices["panels"]):
            tile = {"rows": rows, "panels": panels, "depth": 256, "prefetch": 512}
            for count in (rows, 2 * rows + 1) if backend.instructions.has_block(rows, panels) else ():
                assert torch.equal(apply_linear(backend, weight, x[:count], tile), expected[:count]), tile


@pytest.mark.parametrize("form", ROUNDED.values())
def test_weights_are_rounded_as_on_this_processor(toolchain, form):
    generator, native = torch.Generator().manual_seed(0), cpu_backend()
    matrix, importance = torch.randn(9, 200, generator=generator), torch.rand(200, generator=generator)
    operands = matrix.half(), quantization_of(form), importance
    expected = native.round(*operands).widened()
    with arm_backend(toolchain, "neon", native.numerics) as backend:
        assert torch.equal(backend.round(*operands).widened(), expected)


@pytest.mark.parametrize(
    ("name", "form", "wanted"),
    [
        ("neon", "fp32", {"fmla"}),
        ("neon", "bf16", {"fmla", "shl"}),
        ("neon", "fp16", {"fmla", "fcvtl"}),
        ("neon", "fp8", {"fmla", "fcvtl"}),
        ("neon", "int8", {"smlal", "smlal2"}),
        ("neon", "int4-g128-bf16", {"smlal", "smlal2"}),
        ("neon", ROUNDED["int4"], {"smull", "sadalp"}),
        ("neon_dotprod", ROUNDED["int4"], {"sdot"}),
    ],
)
def test_the_inner_loop_is_compiled_to_neon(toolchain, system_program, name, form, wanted):
    library = toolchain.library(linear_build(ARM_SETS[name], form, "fp32"))
    command = [system_program("aarch64-linux-gnu-objdump"), "--disassemble=block_4x1", library]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert wanted <= set(re.findall(r"\t(\w+)\tv\d+\.", listing))
