"""The source files and compiler flags of each library of C kernels."""

from typing import NamedTuple

from ssd_kernels.cpu.arguments import TYPE_CODES
from ssd_kernels.formats import quantization_of
from ssd_kernels.numerics import FloatType, WeightFormat
from ssd_kernels.processor import InstructionSet

_LAYER_FILES = ("rounding.c", "packing.c", "norm_rope.c", "attention.c", "routing.c", "copy_slots.c")
_SAMPLING_FILES = ("logits.c", "sampling.c", "fork.c")


class Build(NamedTuple):
    files: tuple[str, ...]
    flags: tuple[str, ...]


def core_build(instructions: InstructionSet) -> Build:
    """Describes the library of the thread pool and every op but the products with weights."""
    return Build(("pool.c", *_LAYER_FILES, *_SAMPLING_FILES, "streaming.c"), instructions.flags)


def linear_build(instructions: InstructionSet, format: WeightFormat, activations: FloatType) -> Build:
    """Describes the library of one weight format's products, so that only formats in use are compiled."""
    form = quantization_of(format)
    values = form.values if form else format
    fits_bf16 = values in ("bf16", "fp8") and activations == "bf16"
    macros = {
        "FORMAT": TYPE_CODES[values],
        "BF16_DOT": fits_bf16 and "avx512_bf16" in instructions.features,
        "SCALE_TYPE": TYPE_CODES[form.scales if form else "fp32"],
        "ZEROS": bool(form and form.zeros),
        "INT8_ACTIVATIONS": bool(form and form.int8_activations),
    }
    definitions = (f"-D{macro}={value:d}" for macro, value in macros.items())
    return Build(("linear.c", "expert_linear.c", "multiply_only.c"), (*instructions.flags, *definitions))
