"""Joins the ops, the tile rules and a launcher into a back end."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ssd_kernels.backend import Step
from ssd_kernels.numerics import Numerics
from ssd_kernels.operands import TORCH_TYPES, BatchLayout, LayerCache
from ssd_kernels.tiles import AttentionShape, ExpertsShape, Shape, Tile
from ssd_kernels.triton import tiling
from ssd_kernels.triton.experts import TritonExperts
from ssd_kernels.triton.launcher import DryLauncher, Launch, Launcher
from ssd_kernels.triton.layers import TritonLayers
from ssd_kernels.triton.packing import blank_weight
from ssd_kernels.triton.resources import resources
from ssd_kernels.triton.sampling import TritonSampling
from ssd_kernels.triton.source_hashes import hash_sources

hash_sources()


class TritonBackend(TritonLayers, TritonExperts, TritonSampling):
    captured_op_bytes = 2048  # a launch's arguments, and its node in the graph

    def __init__(self, numerics: Numerics, launcher: Launcher) -> None:
        self.numerics = numerics
        self.launcher = launcher
        self.device, self.fast_paths = launcher.device, launcher.fast_paths
        self.buffer_type = TORCH_TYPES[numerics.activations]

    def claim_thread(self) -> None:
        self.launcher.claim_thread()

    def capture(self, step: Step) -> Step:
        return self.launcher.capture(step)

    def call_torch(self, step: Step) -> None:
        self.launcher.submit(step)

    def synchronize(self) -> None:
        self.launcher.synchronize()

    def close(self) -> None:
        self.launcher.close()

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        buffer = super().zeros(shape, dtype)
        self.synchronize()  # another thread, with another stream, may be the first to use it
        return buffer

    def tile_choices(self, shape: Shape) -> Mapping[str, Sequence[int]]:
        return tiling.choices(shape, self.numerics)

    def default_tile(self, shape: Shape, rows: int) -> Tile:
        return tiling.default(shape, rows, self.numerics)

    def order_parameters(self, shape: Shape) -> Sequence[str]:
        return tiling.order_parameters(shape)

    def tile_problem(self, shape: Shape, rows: int, tile: Tile) -> str | None:
        """Returns why the tile cannot run. On a GPU it compiles the tile, to see shared memory and spills."""
        problem = super().tile_problem(shape, rows, tiling.completed(shape, tile))
        architecture = self.launcher.architecture
        if problem or architecture is None:
            return problem
        dry = TritonBackend(self.numerics, DryLauncher(architecture, self.fast_paths))
        for work in dry.launcher.record(lambda: dry._call_on_dummy_operands(shape, rows, tile)):
            if isinstance(work, Launch) and (problem := resources(work, architecture).problem):
                # The default runs anyway, though another Triton may spill a few bytes of it.
                return None if tile == self.default_tile(shape, rows) else problem
        return None

    def _call_on_dummy_operands(self, shape: Shape, rows: int, tile: Tile) -> None:
        """Calls the op with the types and alignments that a model gives it, and so with the same binary."""
        positions, block_tables = self.zeros((rows,), torch.int32), self.zeros((1, 64), torch.int32)
        layout = BatchLayout(rows, positions, block_tables, page_size=16)

        def cache(heads: AttentionShape) -> LayerCache:
            pool = self.zeros((heads.kv_heads, 1024, heads.head_dim), TORCH_TYPES[self.numerics.kv])
            return LayerCache(pool, pool)

        if isinstance(shape, AttentionShape):
            queries = self.zeros((rows, shape.heads * shape.head_dim), self.buffer_type)
            self.attention(shape, queries, layout, cache(shape), queries, tile)
            return
        weight = blank_weight(shape, self.device)
        results = rows * shape.active if isinstance(shape, ExpertsShape) else rows
        x = self.zeros((rows if shape.gated else results, shape.inputs), self.buffer_type)
        out = self.zeros((results, shape.outputs), torch.float32 if shape.keeps_sums else self.buffer_type)
        if isinstance(shape, ExpertsShape):
            self.expert_linear(x, weight, self.empty_routing(rows, shape.experts, shape.active), out, tile)
        elif shape.heads and not shape.head_norm:
            rope = self.zeros((1, shape.heads.head_dim), torch.float32)
            self.linear_rope(x, weight, out, tile, shape.heads, layout, rope, cache(shape.heads))
        else:
            self.linear(x, weight, out, tile)
