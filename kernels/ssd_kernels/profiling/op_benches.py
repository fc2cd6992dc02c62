"""The bench of each tuned op."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.numerics import BYTES
from ssd_kernels.operands import BatchLayout, LayerCache, Routing, Weight
from ssd_kernels.profiling.layer_cases import random_cache
from ssd_kernels.profiling.shape_bench import Call, ShapeBench
from ssd_kernels.quantized import Quantized
from ssd_kernels.rounding import in_format
from ssd_kernels.tiles import AttentionShape, ExpertsShape, LinearShape, Shape, Tile

_DISTINCT_OUTPUTS = 251  # a weight repeats this many rows, so the reference need not multiply all of it
_PAGE_SIZE = 16


class _ProductBench(ShapeBench):
    shape: LinearShape

    def __init__(self, backend: Backend, shape: LinearShape, cold_bytes: int | None) -> None:
        super().__init__(backend, shape, round(shape.bytes_read(1)), cold_bytes)
        self.format, self.row_operations = shape.format, 2 * shape.products
        outputs = min(shape.outputs, _DISTINCT_OUTPUTS)
        small = LinearShape(shape.inputs, outputs, shape.format, shape.gated, activation=shape.activation)
        floats = (self._inputs.normal(small.weight_rows, shape.inputs) * shape.inputs**-0.5).bfloat16()
        self._distinct = in_format(small, floats, floats.device)  # once, so that both back ends get the same
        self._small = self._reference.pack(small, self._distinct)

    def _matrix(self, shift: int = 0) -> Tensor | Quantized:
        """Returns a matrix whose output i is distinct output i + `shift`."""
        count, halves = self._small.shape.outputs, 2 if self.shape.gated else 1
        origins = (torch.arange(self.shape.outputs) + shift) % count
        return self._distinct[torch.cat([origins + half * count for half in range(halves)])]

    def _expected_product(self, x: Tensor, shifts: Tensor | int = 0) -> Tensor:
        distinct = torch.empty(len(x), self._small.shape.outputs)
        self._reference.linear(x.cpu(), self._small, distinct, {})
        origins = (torch.arange(self.shape.outputs) + shifts) % distinct.shape[1]
        return distinct.gather(1, origins.expand(len(x), -1))

    def _out(self, rows: int) -> Tensor:
        out_type = torch.float32 if self.shape.keeps_sums else self.backend.buffer_type
        return self.backend.zeros((rows, self.shape.outputs), out_type)

    def _copied(self, weight: Weight, count: int) -> list[Weight]:
        def copy() -> Weight:
            data = self.backend.zeros(weight.data.shape, weight.data.dtype).copy_(weight.data)
            scale, zeros = (None if each is None else each.clone() for each in (weight.scale, weight.zeros))
            return replace(weight, data=data, scale=scale, zeros=zeros)

        return [weight, *(copy() for _ in range(count - 1))]


class _LinearBench(_ProductBench):
    def __init__(self, backend: Backend, shape: LinearShape, cold_bytes: int | None) -> None:
        super().__init__(backend, shape, cold_bytes)
        self._weights = self._copied(backend.pack(shape, self._matrix()), self._copies)

    def _build_call(self, rows: int) -> Call:
        backend, weights = self.backend, self._weights
        x, out = self._buffer(rows, self.shape.inputs), self._out(rows)
        expected = partial(self._expected_product, x)
        heads = self.shape.heads
        if heads is None or self.shape.head_norm or not backend.fuses_rope:
            return Call(lambda copy, tile: backend.linear(x, weights[copy], out, tile), out, expected)
        # The fused kernel runs, and turns every row by an angle of zero.
        layout, slots = self._inputs.layout([list(range(rows))], _PAGE_SIZE)
        cache, rope = (
            random_cache(self._inputs, heads, slots),
            backend.zeros((rows, heads.head_dim), torch.float32),
        )
        rope[:, : heads.head_dim // 2] = 1

        def run(copy: int, tile: Tile) -> None:
            backend.linear_rope(x, weights[copy], out, tile, heads, layout, rope, cache)

        return Call(run, out, expected)


class _ExpertsBench(_ProductBench):
    """Rows choose at random. Each call takes the next copy of the weights, and later the next experts.

    Experts that lie `active` apart are equal, so that every call has the same result.
    """

    shape: ExpertsShape

    def __init__(self, backend: Backend, shape: ExpertsShape, cold_bytes: int | None) -> None:
        super().__init__(backend, shape, cold_bytes)
        self._kinds = math.gcd(shape.experts, shape.active)
        self._turns = min(self._copies, shape.experts // shape.active)
        packed = backend.pack_experts(shape, (self._matrix(n % self._kinds) for n in range(shape.experts)))
        self._weights = self._copied(packed, math.ceil(self._copies / self._turns))

    def bytes_read(self, rows: int) -> int:
        return int(self._routing(rows, 0).starts.diff().count_nonzero()) * self.shape.expert.nbytes

    def _routing(self, rows: int, turn: int) -> Routing:
        shape = self.shape
        logits = torch.randn(rows, shape.experts, generator=torch.Generator().manual_seed(rows))
        logits[0, : shape.active] += 100  # so that one row's turns share no expert
        positions = torch.zeros(rows, dtype=torch.int32)
        routing = self._reference.empty_routing(rows, shape.experts, shape.active)
        layout = BatchLayout(rows, positions, positions[:1, None], _PAGE_SIZE)
        self._reference.route(logits.roll(turn * shape.active, 1), layout, routing)
        return routing

    def _build_call(self, rows: int) -> Call:
        backend, shape, weights = self.backend, self.shape, self._weights
        on_host = [self._routing(rows, turn) for turn in range(self._turns)]
        routings = [Routing(*(part.to(backend.device) for part in vars(each).values())) for each in on_host]
        shared = shape.active if shape.gated else 1
        x, out = self._buffer(rows * shape.active // shared, shape.inputs), self._out(rows * shape.active)

        def run(copy: int, tile: Tile) -> None:
            turn, index = divmod(copy, len(weights))
            backend.expert_linear(x, weights[index], routings[turn], out, tile)

        shifts = on_host[0].experts.view(-1, 1) % self._kinds
        return Call(run, out, lambda: self._expected_product(x.repeat_interleave(shared, 0), shifts))


class _AttentionBench(ShapeBench):
    """Attention for the last rows of one request's context."""

    shape: AttentionShape

    def __init__(self, backend: Backend, shape: AttentionShape, cold_bytes: int | None, context: int) -> None:
        seen = int(shape.visible(context))
        nbytes = 2 * shape.kv_heads * seen * shape.head_dim * BYTES[backend.numerics.kv]
        super().__init__(backend, shape, nbytes, cold_bytes)
        self.format = backend.numerics.activations
        self.row_operations = 2 * shape.heads * shape.head_dim * seen  # at least half is not masked
        self._context = context
        self._paged, slots = self._inputs.layout([[context - 1]], _PAGE_SIZE)
        cache = random_cache(self._inputs, shape, slots)
        both = torch.stack([cache.keys, cache.values])
        pool = backend.zeros((self._copies, *both.shape), both.dtype).copy_(both)
        self._caches = [LayerCache(keys, values) for keys, values in pool]

    def _build_call(self, rows: int) -> Call:
        backend, shape, caches, reference = self.backend, self.shape, self._caches, self._reference
        positions = torch.arange(-rows, 0, dtype=torch.int32) % self._context
        layout = replace(self._paged, width=rows, positions=positions.to(backend.device))
        queries, out = (self._buffer(rows, shape.heads * shape.head_dim) for _ in range(2))

        def expected() -> Tensor:
            result, cache = torch.empty(out.shape), LayerCache(caches[0].keys.cpu(), caches[0].values.cpu())
            on_host = BatchLayout(rows, positions, layout.block_tables.cpu(), _PAGE_SIZE)
            reference.attention(shape, queries.cpu(), on_host, cache, result, {})
            return result

        def run(copy: int, tile: Tile) -> None:
            backend.attention(shape, queries, layout, caches[copy], out, tile)

        return Call(run, out, expected)


def open_bench(
    backend: Backend, shape: Shape, *, cold_bytes: int | None = None, context: int = 256
) -> ShapeBench:
    """Opens a bench whose copies hold `cold_bytes` in all, by default several times the device's cache."""
    if isinstance(shape, ExpertsShape):
        return _ExpertsBench(backend, shape, cold_bytes)
    if isinstance(shape, LinearShape):
        return _LinearBench(backend, shape, cold_bytes)
    return _AttentionBench(backend, shape, cold_bytes, context)
