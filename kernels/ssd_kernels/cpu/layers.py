"""The ops of a transformer layer, as calls of the C functions of the same names."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ssd_kernels.cpu import arguments as fields
from ssd_kernels.cpu import panels
from ssd_kernels.cpu.arguments import DTYPE_CODES, TYPE_CODES, StructFields, dense, double
from ssd_kernels.cpu.tiling import CpuTiling
from ssd_kernels.formats import Quantization
from ssd_kernels.operands import TORCH_TYPES, BatchLayout, HeadNorm, LayerCache, Weight
from ssd_kernels.quantized import Quantized
from ssd_kernels.rounding import in_format
from ssd_kernels.tiles import AttentionShape, LinearShape, Tile


class CpuLayers(CpuTiling):
    def round(self, matrix: Tensor, form: Quantization, importance: Tensor | None = None) -> Quantized:
        if form.values != "int8" and not (form.zeros and importance is not None):
            return super().round(matrix, form)
        (rows, inputs), matrix = matrix.shape, matrix.contiguous()
        out = Quantized.empty(form, rows, inputs, self.device)
        padded = None if importance is None else pad(importance.float(), (0, form.group))
        self._call_now(
            self._op("round_rows"),
            *(matrix.data_ptr(), inputs * matrix.itemsize, DTYPE_CODES[matrix.dtype], rows, inputs),
            *(form.group or inputs, TYPE_CODES[form.scales]),
            *(0 if each is None else each.data_ptr() for each in (padded, out.values, out.scales, out.zeros)),
        )
        return out

    def pack(self, shape: LinearShape, matrix: Tensor | Quantized, bias: Tensor | None = None) -> Weight:
        bias = None if bias is None else panels.by_panel(shape, bias.float()[:, None])
        return replace(self._pack(shape, shape, 1, [matrix]), bias=bias)

    def embed(
        self, table: Weight, tokens: Tensor, out: Tensor, first_token: int = 0, scale: float = 1
    ) -> None:
        count = out.shape[0]
        self._call(
            self._op("embed"),
            (table, tokens, out),
            *panels.weight_fields(table),
            dense(tokens, torch.int32, count),
            *fields.matrix(out, count, table.shape.inputs),
            count,
            first_token,
            double(scale),
        )

    def add_rms_norm(
        self,
        parts: Tensor,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        out: Tensor,
        *,
        first: bool = False,
        post_norm: Tensor | None = None,
    ) -> None:
        part_count, count, hidden = parts.shape
        self._call(
            self._op("add_rms_norm"),
            (parts, residual, weight, out, post_norm),
            dense(parts, torch.float32, 0),
            part_count,
            count,
            hidden,
            *fields.matrix(residual, count, hidden),
            *fields.matrix(out, count, hidden),
            dense(weight, torch.float32, hidden),
            double(eps),
            first,
            0 if post_norm is None else dense(post_norm, torch.float32, hidden),
        )

    def linear(self, x: Tensor, weight: Weight, out: Tensor, tile: Tile) -> None:
        rows = len(x)
        arguments = self._linear_fields(x, weight, out, tile, rows, rows, rows)
        self._call(self._linear_op("linear", weight.shape.format), (x, weight, out), *arguments)

    def rope_write(
        self,
        shape: AttentionShape,
        qkv: Tensor,
        layout: BatchLayout,
        rope: Tensor,
        cache: LayerCache,
        norm: HeadNorm | None = None,
    ) -> None:
        count, size = qkv.shape[0], shape.head_dim
        self._call(
            self._op("rope_write"),
            (qkv, layout, rope, cache, norm),
            *fields.layout_fields(layout, count),
            *fields.cache_fields(shape, cache),
            *fields.matrix(qkv, count, (shape.heads + 2 * shape.kv_heads) * size),
            *fields.matrix(rope, rope.shape[0], size),
            0 if norm is None else dense(norm.query, torch.float32, size),
            0 if norm is None else dense(norm.key, torch.float32, size),
            0 if norm is None else double(norm.eps),
        )

    def attention(
        self,
        shape: AttentionShape,
        queries: Tensor,
        layout: BatchLayout,
        cache: LayerCache,
        out: Tensor,
        tile: Tile,
    ) -> None:
        count, columns = queries.shape[0], shape.heads * shape.head_dim
        self._check_tile(shape, count, tile)
        self._call(
            self._op("attention"),
            (queries, layout, cache, out),
            *fields.layout_fields(layout, count),
            *fields.cache_fields(shape, cache),
            *fields.matrix(queries, count, columns),
            *fields.matrix(out, count, columns),
            shape.window,
            *(tile["queries"], tile["values"], tile["prefetch"]),
        )

    def copy_slots(self, storage: Tensor, history: Tensor, sources: Tensor, destinations: Tensor) -> None:
        (planes, slots, size), count = storage.shape, len(sources)
        self._call(
            self._op("copy_slots"),
            (storage, history, sources, destinations),
            dense(storage, TORCH_TYPES[self.numerics.kv], 0),
            *(planes, slots, size * storage.itemsize),
            dense(history, torch.int32, slots),
            dense(sources, torch.int32, count),
            dense(destinations, torch.int32, count),
            count,
        )

    def _pack(
        self, shape: LinearShape, each: LinearShape, count: int, matrices: Iterable[Tensor | Quantized]
    ) -> Weight:
        """Packs `count` matrices of the shape `each`, one after another."""
        data = self.zeros((count, panels.panel_count(each), panels.panel_bytes(each)), torch.uint8)
        scales = None
        self._linear_op("linear", shape.format)  # compiles now, while the model loads
        for index, matrix in enumerate(matrices):
            held = in_format(each, matrix, self.device)
            if isinstance(held, Tensor):
                values = held if held.dtype in (torch.bfloat16, torch.float16) else held.float()
            else:
                values, records = held.values, panels.scale_records(each, held)
                scales = self.zeros((count, *records.shape), torch.uint8) if scales is None else scales
                scales[index] = records
            values = values if values.stride(1) == 1 else values.contiguous()
            source = values.data_ptr(), values.stride(0) * values.itemsize, DTYPE_CODES.get(values.dtype, 0)
            self._call_now(
                self._op("pack"), *panels.weight_fields(Weight(each, data[index], None, scales)), *source
            )
        return Weight(shape, data, None, scales)

    def _linear_fields(
        self, x: Tensor, weight: Weight, out: Tensor, tile: Tile, rows: int, x_rows: int, out_rows: int
    ) -> StructFields:
        shape = weight.shape
        self._check_tile(shape, rows, tile)
        return (
            *panels.weight_fields(weight),
            *fields.matrix(x, x_rows, shape.inputs),
            *fields.matrix(out, out_rows, shape.outputs),
            rows,
            TYPE_CODES[self.numerics.activations],
            shape.activation == "gelu",
            *(tile["rows"], tile["panels"], tile["depth"], tile["prefetch"]),
        )
