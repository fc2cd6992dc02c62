"""Launches the ops of a transformer layer."""

import math
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ssd_kernels.operands import BatchLayout, HeadNorm, LayerCache, Weight
from ssd_kernels.peers import PeerBuffers
from ssd_kernels.tiles import AttentionShape, Tile
from ssd_kernels.triton.addressing import attention_arguments, slot_arguments
from ssd_kernels.triton.packing import weight_arguments
from ssd_kernels.triton.products import MOST_REGISTERS, TRITON_TYPES, TritonProducts
from ssd_kernels.triton.programs import attention, linear, merge, norm, rowwise
from ssd_kernels.triton.tiling import Merge, operand_type

_REDUCE_REGISTERS = 64  # given no limit, it uses too few to have eight ranks' loads in flight


def _norm_arguments(
    residual: Tensor, weight: Tensor, eps: float, out: Tensor, first: bool, post_norm: Tensor | None
) -> dict[str, Any]:
    """Returns what both norms take. With the same block and warps they add a row's squares in one order."""
    block = next_power_of_2(residual.shape[1])
    return {
        "residual": residual, "weight": weight, "out": out, "first": int(first), "eps": float(eps),
        "hidden": residual.shape[1], "residual_stride": residual.stride(0), "out_stride": out.stride(0),
        "post_norm": post_norm, "BLOCK": block, "num_warps": min(max(block // 256, 1), 16),
    }  # fmt: skip


def _rope_arguments(
    shape: AttentionShape, layout: BatchLayout, rope: Tensor, cache: LayerCache
) -> dict[str, Any]:
    return dict(
        rope=rope, keys=cache.keys, values=cache.values, heads=shape.heads, kv_heads=shape.kv_heads,
        head_stride=cache.keys.stride(0), HALF=shape.head_dim // 2, **slot_arguments(layout),
    )  # fmt: skip


class TritonLayers(TritonProducts):
    reads_peer_memory = fuses_rope = True

    def embed(
        self, table: Weight, tokens: Tensor, out: Tensor, first_token: int = 0, scale: float = 1
    ) -> None:
        hidden, block = table.shape.inputs, 1024
        self.launcher.launch(
            rowwise.embed, (len(tokens), cdiv(hidden, block)),
            **weight_arguments(table, self.launcher.architecture), tokens=tokens, out=out,
            first_token=first_token, table_rows=table.shape.outputs, hidden=hidden, out_stride=out.stride(0),
            factor=None if scale == 1 else float(scale), BLOCK=block,
        )  # fmt: skip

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
        arguments = _norm_arguments(residual, weight, eps, out, first, post_norm)
        self.launcher.launch(norm.add_rms_norm, (len(out),), parts=parts, part_count=len(parts), **arguments)

    def reduce_rms_norm(
        self,
        peers: PeerBuffers,
        slot: int,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        out: Tensor,
        *,
        first: bool = False,
        post_norm: Tensor | None = None,
    ) -> None:
        rows, hidden = residual.shape
        arguments = _norm_arguments(residual, weight, eps, out, first, post_norm)
        threads = 32 * arguments["num_warps"]
        chunk = min(arguments["BLOCK"], 4 * threads)  # a thread has one load in flight from each rank
        self.launcher.launch(
            norm.reduce_rms_norm, (rows, cdiv(hidden, chunk)),
            header=peers.memory.view(-1).view(torch.int32), addresses=peers.addresses, stop=peers.stop,
            arrivals=self.launcher.workspace("arrivals", rows, torch.int32), rank=peers.rank, slot=slot,
            part_offset=peers.offset(slot, rows, hidden), RANKS=len(peers.addresses), THREADS=threads,
            sums=None if post_norm is None else self.launcher.workspace("sums", rows * hidden), CHUNK=chunk,
            maxnreg=_REDUCE_REGISTERS, **arguments,
        )  # fmt: skip

    def linear_rope(
        self,
        x: Tensor,
        weight: Weight,
        qkv: Tensor,
        tile: Tile,
        shape: AttentionShape,
        layout: BatchLayout,
        rope: Tensor,
        cache: LayerCache,
        norm: HeadNorm | None = None,
    ) -> None:
        tile = self._checked(weight.shape, len(x), tile)
        if norm or tile["cublas"]:  # a norm needs a whole head, which a program may not hold
            super().linear_rope(x, weight, qkv, tile, shape, layout, rope, cache, norm)
        else:
            rotation = _rope_arguments(shape, layout, rope, cache)
            self._launch_dense(linear.linear_rope, x, weight, qkv, tile, **rotation)

    def rope_write(
        self,
        shape: AttentionShape,
        qkv: Tensor,
        layout: BatchLayout,
        rope: Tensor,
        cache: LayerCache,
        norm: HeadNorm | None = None,
    ) -> None:
        block_heads = 16
        self.launcher.launch(
            rowwise.rope_write, (len(qkv), cdiv(shape.heads + 2 * shape.kv_heads, block_heads)),
            qkv=qkv, qkv_stride=qkv.stride(0), **_rope_arguments(shape, layout, rope, cache),
            query_weight=norm.query if norm else None, key_weight=norm.key if norm else None,
            eps=float(norm.eps) if norm else 0.0, BLOCK_HEADS=block_heads,
            BLOCK_HALF=next_power_of_2(shape.head_dim // 2),
        )  # fmt: skip

    def attention(
        self,
        shape: AttentionShape,
        queries: Tensor,
        layout: BatchLayout,
        cache: LayerCache,
        out: Tensor,
        tile: Tile,
    ) -> None:
        count = len(queries)
        tile = self._checked(shape, count, tile)
        stored = tile["merge"] != Merge.ONE_PROGRAM
        parts = count * shape.heads * tile["splits"] if stored else 1
        common = {
            "sums": self.launcher.workspace("sums", parts * shape.head_dim),
            "row_max": self.launcher.workspace("row_max", parts),
            "row_sum": self.launcher.workspace("row_sum", parts),
            "out": out,
            "out_stride": out.stride(0),
            "heads": shape.heads,
            "DIM": shape.head_dim,
            "BLOCK_N": tile["block_n"],
            "BLOCK_D": max(16, next_power_of_2(shape.head_dim)),
            "SPLITS": tile["splits"],
        }
        requests, group = layout.request_count(count), shape.heads // shape.kv_heads
        if layout.packing:  # see `_find_tile`
            tiles = requests + count * group // tile["block_m"]
        else:
            tiles = requests * cdiv(layout.width * group, tile["block_m"])
        scratch_slots = layout.scratch.stride if layout.scratch else 0
        blocks = cdiv(layout.block_tables.shape[1] * layout.page_size + scratch_slots, tile["block_n"])
        self.launcher.launch(
            attention.attend, (tiles, shape.kv_heads, min(tile["splits"], blocks) if stored else 1),
            queries=queries, keys=cache.keys, values=cache.values, kv_heads=shape.kv_heads,
            arrivals=self.launcher.workspace("arrivals", tiles * shape.kv_heads, torch.int32),
            scale=shape.head_dim**-0.5 * math.log2(math.e), query_stride=queries.stride(0),
            head_stride=cache.keys.stride(0), request_count=requests, **attention_arguments(layout), **common,
            OPERAND=TRITON_TYPES[operand_type(shape, self.numerics)], BLOCK_M=tile["block_m"],
            WINDOW=shape.window, MERGE=tile["merge"], num_warps=tile["warps"], num_stages=tile["stages"],
            maxnreg=MOST_REGISTERS,
        )  # fmt: skip
        if tile["merge"] == Merge.SECOND_KERNEL:
            self.launcher.launch(
                merge.merge_splits, (count, cdiv(shape.heads, 4)),
                positions=layout.positions, offset=layout.offset, **common, BLOCK_HEADS=4,
            )  # fmt: skip

    def copy_slots(self, storage: Tensor, history: Tensor, sources: Tensor, destinations: Tensor) -> None:
        (planes, slots, size), block_planes = storage.shape, 32
        self.launcher.launch(
            rowwise.copy_slots, (len(sources), cdiv(planes, block_planes)),
            storage=storage, history=history, sources=sources, destinations=destinations, planes=planes,
            slots=slots, DIM=size, BLOCK_PLANES=block_planes, BLOCK_D=next_power_of_2(size),
        )  # fmt: skip
