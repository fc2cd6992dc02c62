"""Operands and calls for tests of `linear`."""

import torch

from ssd_kernels.formats import quantization_of
from ssd_kernels.operands import TORCH_TYPES
from ssd_kernels.quantized import VALUE_TYPES, Quantized


def any_bytes(name, rows, inputs):
    form, generator = quantization_of(name), torch.Generator().manual_seed(inputs)
    size, groups = (rows, form.value_bytes(inputs)), (rows, form.groups(inputs))
    values = torch.randint(256, size, dtype=torch.uint8, generator=generator)
    values[0], values[1], values[2] = 0xFF, 0, 0x80
    if form.values == "fp8":
        values[values & 0x7F == 0x7F] -= 1
    scales = torch.randn(groups, generator=generator).to(TORCH_TYPES[form.scales])
    zeros = torch.randint(129, groups, dtype=torch.uint8, generator=generator) if form.zeros else None
    return Quantized(form, inputs, values.view(VALUE_TYPES[form.values]), scales, zeros)


def apply_linear(backend, weight, x, tile=None):
    out = torch.full((len(x), weight.shape.outputs), torch.nan)
    backend.linear(x, weight, out, tile or backend.default_tile(weight.shape, len(x)))
    return out
