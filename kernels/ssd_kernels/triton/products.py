"""Packs weights, and launches their products."""

from dataclasses import replace
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ssd_kernels.backend import Backend
from ssd_kernels.errors import InvalidTile
from ssd_kernels.operands import TORCH_TYPES, Weight
from ssd_kernels.quantized import Quantized
from ssd_kernels.rounding import in_format
from ssd_kernels.tiles import Activation, LinearShape, Shape, Tile
from ssd_kernels.triton.launcher import Launcher
from ssd_kernels.triton.packing import pack_quantized, thread_run, weight_arguments
from ssd_kernels.triton.programs import linear
from ssd_kernels.triton.tiling import completed, operand_type

TRITON_TYPES = {"fp32": tl.float32, "bf16": tl.bfloat16, "fp16": tl.float16}
MOST_REGISTERS = 255  # given no limit, the assembler may spill to fit one more program
_PIECE_ROWS = 512


def gate_of(shape: LinearShape) -> Activation | None:
    return shape.activation if shape.gated else None


def _interleave(halves: Tensor, out: Tensor) -> Tensor:
    """Copies gate and up rows into `out` in alternation, so that one program holds both.

    A strided copy passes through a temporary on the GPU. One of a layer's size would be cut up for the next
    weights, and the allocator could never return what they left of it.
    """
    for first, half in enumerate(halves.chunk(2)):
        for place, piece in zip(out[first::2].split(_PIECE_ROWS), half.split(_PIECE_ROWS), strict=True):
            place.copy_(piece)
    return out


def _multiply(x: Tensor, weight: Tensor, sums: Tensor) -> None:
    """Sets `sums` (fp32) to x @ weight.T by torch. Only cuBLAS takes 16-bit operands to an fp32 result."""
    if x.device.type == "cpu":
        torch.mm(x.to(weight.dtype).float(), weight.float().T, out=sums)
    else:
        torch.mm(x.to(weight.dtype), weight.T, out_dtype=torch.float32, out=sums)


class TritonProducts(Backend):
    launcher: Launcher

    def pack(self, shape: LinearShape, matrix: Tensor | Quantized, bias: Tensor | None = None) -> Weight:
        def placed(values: Tensor, dtype: torch.dtype) -> Tensor:
            copy = torch.empty(values.shape, dtype=dtype, device=self.device)
            return _interleave(values, copy) if shape.gated else copy.copy_(values)

        held = in_format(shape, matrix, self.device)
        if isinstance(held, Tensor):
            weight = Weight(shape, placed(held, TORCH_TYPES[shape.format]))
        else:
            weight = pack_quantized(shape, held, self.device, thread_run(self.launcher.architecture))
        weight = replace(weight, bias=None if bias is None else placed(bias, torch.float32))
        self.synchronize()  # another thread, with another stream, may be the first to use it
        return weight

    def linear(self, x: Tensor, weight: Weight, out: Tensor, tile: Tile) -> None:
        tile = self._checked(weight.shape, len(x), tile)
        if tile["cublas"]:
            self._cublas_linear(x, weight, out)
        else:
            self._launch_dense(linear.linear, x, weight, out, tile, GATE=gate_of(weight.shape))

    def _launch_dense(
        self, kernel: Any, x: Tensor, weight: Weight, out: Tensor, tile: Tile, **arguments: Any
    ) -> None:
        arguments |= {**self._bias_arguments(weight), "PREFETCH": tile["prefetch"]}
        self._launch_product(kernel, cdiv(len(x), tile["block_m"]), x, weight, out, tile, **arguments)

    def _launch_product(
        self, kernel: Any, blocks: int, x: Tensor, weight: Weight, out: Tensor, tile: Tile, **arguments: Any
    ) -> None:
        shape, rows, columns = weight.shape, len(out), weight.shape.weight_rows
        span = cdiv(cdiv(shape.inputs, tile["splits"]), tile["block_k"]) * tile["block_k"]
        splits = cdiv(shape.inputs, span)
        serial = bool(tile["serial"]) and splits > 1
        grid = (blocks, cdiv(columns, tile["block_n"]), 1 if serial else splits)
        self.launcher.launch(
            kernel, grid,
            x=x, **weight_arguments(weight, self.launcher.architecture),
            partials=self.launcher.workspace("sums", splits * rows * columns if grid[2] > 1 else 1),
            arrivals=self.launcher.workspace("arrivals", grid[0] * grid[1], torch.int32),
            rows=rows, inputs=shape.inputs, columns=columns, x_stride=x.stride(0), out_stride=out.stride(0),
            out=out, span=span, splits=splits, ACTIVATION=TRITON_TYPES[self.numerics.activations],
            OPERAND=TRITON_TYPES[operand_type(shape, self.numerics)],
            BLOCK_M=tile["block_m"], BLOCK_N=tile["block_n"], BLOCK_K=tile["block_k"], SERIAL=serial,
            num_warps=tile["warps"], num_stages=tile["stages"], maxnreg=MOST_REGISTERS, **arguments,
        )  # fmt: skip

    def _bias_arguments(self, weight: Weight) -> dict[str, Any]:
        if weight.bias is None:
            return {"bias": self.launcher.workspace("unread", 1), "biased": 0}
        return {"bias": weight.bias, "biased": 1}

    def _cublas_linear(self, x: Tensor, weight: Weight, out: Tensor) -> None:
        rows, columns = len(x), weight.shape.weight_rows
        plain = weight.bias is None and not weight.shape.gated
        if plain and out.dtype == torch.float32 and out.is_contiguous():
            self.call_torch(lambda: _multiply(x, weight.data, out))
            return
        sums = self.launcher.workspace("sums", rows * columns)[: rows * columns].view(rows, columns)
        self.call_torch(lambda: _multiply(x, weight.data, sums))
        self.launcher.launch(
            linear.epilogue, (cdiv(rows, 4), cdiv(columns, 256)),
            sums=sums, **self._bias_arguments(weight), out=out, rows=rows, columns=columns,
            out_stride=out.stride(0), GATE=gate_of(weight.shape), BLOCK_M=4, BLOCK_N=256,
        )  # fmt: skip

    def _checked(self, shape: Shape, rows: int, tile: Tile) -> Tile:
        tile = completed(shape, tile)
        problem = Backend.tile_problem(self, shape, rows, tile)  # the values alone: this compiles nothing
        if problem:
            raise InvalidTile(f"The tile for {shape.key} cannot run: {problem}.")
        return tile
