"""Lays quantised matrices out for the kernels of `programs/widening.py`.

Values are int32 [chunks, rows, 4]. A chunk is 16 bytes of a row, so a block of rows reads it in one piece.
Each of its words goes to one of the four threads that hold that row for the matrix instruction. Threads take
the inputs in turn, `run` at a time. A thread's inputs alternate between its word's halves, lowest bits first,
so that one mask leaves two neighbours where the instruction wants them. int8 values are stored plus 128.

Scales and zeros are [groups, rows], with the rows padded to whole words.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv

from ssd_kernels.formats import Quantization
from ssd_kernels.operands import TORCH_TYPES, Weight
from ssd_kernels.quantized import Quantized, pack_nibbles, unpack_nibbles
from ssd_kernels.tiles import ExpertsShape, LinearShape

_CHUNK_BYTES = 16
_PIECE_WEIGHTS = 1 << 23
_SCALE_LIMIT = 127  # the kernels multiply a group's scale by 512 in fp16, or by up to 2 ** 120 in bf16


def thread_run(architecture: int | None) -> int:
    """Returns how many neighbouring inputs Triton gives a thread. A wrong guess would cost only speed."""
    return 2 if architecture == 90 else 4


def weight_arguments(weight: Weight, architecture: int | None) -> dict[str, Any]:
    form = weight.shape.quantization
    values, group, run = (form.values, form.group, thread_run(architecture)) if form else (None, 0, 0)
    tensors = {"weight": weight.data, "scale": weight.scale, "zeros": weight.zeros}
    return {**tensors, "VALUES": values, "GROUP": group, "RUN": run}


def blank_weight(shape: LinearShape, device: torch.device) -> Weight:
    """Allocates a weight of zeros in any format."""
    form, rows = shape.quantization, shape.weight_rows
    stack = (shape.experts,) if isinstance(shape, ExpertsShape) else ()
    if form is None:
        return Weight(
            shape, torch.zeros(*stack, rows, shape.inputs, dtype=TORCH_TYPES[shape.format], device=device)
        )
    chunks, groups = cdiv(form.value_bytes(shape.inputs), _CHUNK_BYTES), form.groups(shape.inputs)
    data = torch.zeros(*stack, chunks, rows, 4, dtype=torch.int32, device=device)
    scale = torch.zeros(*stack, groups, cdiv(rows, 4) * 4, dtype=TORCH_TYPES[form.scales], device=device)
    zeros = torch.zeros_like(scale, dtype=torch.uint8) if form.zeros else None
    return Weight(shape, data, None, scale, zeros)


def pack_quantized(shape: LinearShape, matrix: Quantized, device: torch.device, run: int) -> Weight:
    """Packs on the device, a few rows at a time. Gate and up rows alternate."""
    form, weight = matrix.form, blank_weight(shape, device)
    if device.type == "meta":
        return weight
    halves, step = 1 + shape.gated, max(1, _PIECE_WEIGHTS // shape.inputs)
    for half in range(halves):
        for first in range(0, shape.outputs, step):
            end = min(first + step, shape.outputs)
            piece = matrix[half * shape.outputs + first : half * shape.outputs + end]
            if form.group and (largest := float(piece.scales.abs().max())) > _SCALE_LIMIT:
                raise ValueError(
                    f"{shape.key} has a scale of {largest:g}; the most on a GPU is {_SCALE_LIMIT}"
                )
            rows = slice(first * halves + half, end * halves, halves)
            weight.data[:, rows] = _words(piece.values.to(device), form, run)
            for table, by_row in ((weight.scale, piece.scales), (weight.zeros, piece.zeros)):
                if table is not None and by_row is not None:
                    table[:, rows] = by_row.to(device).T
    return weight


def _words(values: Tensor, form: Quantization, run: int) -> Tensor:
    codes = pad(values.view(torch.uint8), (0, -values.shape[1] % _CHUNK_BYTES))
    codes = unpack_nibbles(codes) if form.bits == 4 else codes ^ 128 if form.values == "int8" else codes
    turns = 8 * _CHUNK_BYTES // form.bits // (4 * run)
    codes = codes.reshape(len(codes), -1, turns, 4, run // 2, 2)  # row, chunk, turn, thread, pair, half
    codes = codes.permute(1, 0, 3, 5, 2, 4).flatten(2)
    return (pack_nibbles(codes) if form.bits == 4 else codes).contiguous().view(torch.int32)
