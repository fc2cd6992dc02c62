"""The sizes and the scales of a weight that is packed in panels. c/panels.h describes the layout."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ssd_kernels.cpu.arguments import TYPE_CODES, StructFields
from ssd_kernels.formats import Quantization
from ssd_kernels.numerics import BYTES
from ssd_kernels.operands import Weight
from ssd_kernels.quantized import Quantized
from ssd_kernels.tiles import LinearShape

PANEL, SPAN, LONGEST_RUN = 16, 32, 256
_LONGEST_INT8_RUN = 64  # c/activations.h: a longer one could overflow int16


def panel_count(shape: LinearShape) -> int:
    return 4 * math.ceil(shape.weight_rows / (4 * PANEL))


def panel_bytes(shape: LinearShape) -> int:
    form, inputs = shape.quantization, math.ceil(shape.inputs / SPAN) * SPAN
    return PANEL * (form.value_bytes(inputs) if form else inputs * BYTES[shape.format])


def run_length(form: Quantization) -> int:
    """Returns how many inputs are summed before their sum is scaled."""
    return math.gcd(form.group, _LONGEST_INT8_RUN if form.int8_activations else LONGEST_RUN)


def by_panel(shape: LinearShape, by_row: Tensor) -> Tensor:
    """Turns [weight rows, n] into [panels, n, PANEL], padded with zeros."""
    halves = 2 if shape.gated else 1
    padding = panel_count(shape) * PANEL // halves - shape.outputs
    padded = pad(by_row.unflatten(0, (halves, -1)), (0, 0, 0, padding))
    return padded.reshape(-1, PANEL, by_row.shape[1]).mT.clone(memory_format=torch.contiguous_format)


def scale_records(shape: LinearShape, matrix: Quantized) -> Tensor:
    """Returns the scales and zero points as bytes: [panels, records, the record's bytes]."""
    form = matrix.form
    parts = [matrix.scales] if matrix.zeros is None else [matrix.scales, matrix.zeros]
    records = torch.cat([by_panel(shape, each).view(torch.uint8) for each in parts], dim=2)
    if records.shape[1] == 1:
        return records
    return records[:, torch.arange(0, shape.inputs, run_length(form)) // form.group]


def weight_fields(weight: Weight) -> StructFields:
    shape, form, scales = weight.shape, weight.shape.quantization, weight.scale
    quantization = (0,) * 5
    if form and scales is not None:
        records = scales.shape[-2]
        quantization = run_length(form), records, TYPE_CODES[form.scales], form.zeros, form.int8_activations
    return (
        *(0 if each is None else each.data_ptr() for each in (weight.data, scales, weight.bias)),
        TYPE_CODES[form.values if form else shape.format],
        shape.inputs,
        shape.outputs,
        shape.gated,
        panel_count(shape),
        *quantization,
    )
