"""Seeded calls of each layer op. A case returns everything that its op may have written."""

import torch
from torch import Tensor

from ssd_kernels.operands import TORCH_TYPES, BatchLayout, HeadNorm, LayerCache, Routing
from ssd_kernels.profiling.inputs import CaseInputs, Paths
from ssd_kernels.reference import ReferenceBackend
from ssd_kernels.rounding import in_format
from ssd_kernels.tiles import AttentionShape, ExpertsShape, LinearShape, Tile

_PADDED = [[0, 1, 2], [-1, -1, -1], [15, 16, -1], [-1, 130, 131]]
PACKED = [[2, 0, 1], [], [-1], [66, 63, 64, -1, 65, 62, 67, 17], [130], [], [129, 128, -1]]


def embed(inputs: CaseInputs, shape: LinearShape, scale: float = 1) -> list[Tensor]:
    first = 5
    table = inputs.weight(shape, inputs.normal(shape.outputs, shape.inputs))
    edges = torch.tensor([-1, 0, shape.outputs - 1, shape.outputs], dtype=torch.int32)
    tokens = inputs.place(torch.cat([edges, inputs.integers(shape.outputs, 5)]) + first)
    out = inputs.matrix(len(tokens), shape.inputs)
    inputs.backend.embed(table, tokens, out, first, scale)
    return [out]


def add_rms_norm(
    inputs: CaseInputs, hidden: int, parts: int, first: bool = False, rows: int = 5, post_norm: bool = False
) -> list[Tensor]:
    residual, out = inputs.matrix(rows, hidden), inputs.buffer(rows, hidden)
    summands, weight = inputs.place(inputs.normal(parts, rows, hidden)), inputs.place(inputs.normal(hidden))
    post = inputs.place(inputs.normal(hidden)) if post_norm else None
    inputs.backend.add_rms_norm(summands, residual, weight, 1e-2, out, first=first, post_norm=post)
    return [residual, out]


def linear(
    inputs: CaseInputs, shape: LinearShape, rows: int, bias: bool = False, tile: Tile | None = None
) -> list[Tensor]:
    backend, count = inputs.backend, shape.weight_rows
    matrix = inputs.normal(count, shape.inputs) * shape.inputs**-0.5
    weight = inputs.weight(shape, matrix, inputs.normal(count) if bias else None)
    x, out = inputs.buffer(rows, shape.inputs), inputs.buffer(rows, shape.outputs)
    backend.linear(x, weight, out, tile or backend.default_tile(shape, rows))
    return [out]


def _logits(inputs: CaseInputs, rows: int, experts: int) -> Tensor:
    """Returns logits with many ties, under which some experts get every row and some none."""
    return (inputs.normal(rows, experts) + 2 * inputs.normal(experts)).mul(2).round() / 2


def _routed(inputs: CaseInputs, experts: int, active: int, positions: list[list[int]]) -> Routing:
    """Returns the reference's routing, on the device."""
    flat = torch.tensor([position for request in positions for position in request], dtype=torch.int32)
    reference = ReferenceBackend(inputs.backend.numerics)
    routing = reference.empty_routing(len(flat), experts, active)
    routing.choices.fill_(2**30)
    reference.route(_logits(inputs, len(flat), experts), BatchLayout(1, flat, flat[:, None], 16), routing)
    return Routing(*map(inputs.place, vars(routing).values()))


def route(
    inputs: CaseInputs, experts: int, active: int, positions: list[list[int]] = PACKED, normalise: bool = True
) -> list[Tensor]:
    layout, _ = inputs.layout(positions, 16)
    rows = len(layout.positions)
    parts = [
        inputs.place(each - 7) for each in vars(inputs.backend.empty_routing(rows, experts, active)).values()
    ]
    logits = inputs.place(_logits(inputs, rows, experts), strided=True)
    inputs.backend.route(logits, layout, Routing(*parts), normalise=normalise)
    return parts


def expert_linear(
    inputs: CaseInputs, shape: ExpertsShape, positions: list[list[int]] = PACKED, tile: Tile | None = None
) -> list[Tensor]:
    backend, routing = inputs.backend, _routed(inputs, shape.experts, shape.active, positions)
    matrices = inputs.normal(shape.experts, shape.weight_rows, shape.inputs) * shape.inputs**-0.5
    weight = backend.pack_experts(shape, (in_format(shape.expert, each, each.device) for each in matrices))
    rows, choices = len(routing.experts), len(routing.choices)
    x = inputs.buffer(rows if shape.gated else choices, shape.inputs)
    out = (inputs.buffer if shape.gated else inputs.matrix)(choices, shape.outputs)
    backend.expert_linear(x, weight, routing, out, tile or backend.default_tile(shape, rows))
    return [out]


def sum_experts(inputs: CaseInputs, hidden: int, active: int) -> list[Tensor]:
    routing = _routed(inputs, 2 * active, active, PACKED)
    products, out = inputs.matrix(len(routing.choices), hidden), inputs.matrix(len(routing.experts), hidden)
    products[routing.experts.flatten() < 0] = torch.nan
    inputs.backend.sum_experts(products, routing, out)
    return [out]


def random_cache(inputs: CaseInputs, shape: AttentionShape, slots: int) -> LayerCache:
    both = inputs.normal(2, shape.kv_heads, slots, shape.head_dim).to(TORCH_TYPES[inputs.backend.numerics.kv])
    return LayerCache(inputs.place(both[0]), inputs.place(both[1]))


def rope_write(
    inputs: CaseInputs,
    shape: AttentionShape,
    positions: list[list[int]] = _PADDED,
    norm: bool = False,
    paths: Paths = "pages",
    hidden: int = 0,
) -> list[Tensor]:
    """With `hidden`, the rows come from a product of that many inputs, by `linear_rope`."""
    layout, slots = inputs.layout(positions, 16, 2 if paths == "branches" else 0, paths)
    cache, size = random_cache(inputs, shape, slots), shape.head_dim
    qkv = inputs.buffer(len(layout.positions), (shape.heads + 2 * shape.kv_heads) * size)
    angles = 3 * inputs.normal(140, size // 2)
    rope = inputs.place(torch.cat([angles.cos(), angles.sin()], dim=1))
    head_norm = HeadNorm(inputs.place(inputs.normal(size)), inputs.place(inputs.normal(size)), 1e-2)
    backend, rotation = inputs.backend, (layout, rope, cache, head_norm if norm else None)
    if hidden:
        product = LinearShape(hidden, qkv.shape[1], backend.numerics.activations)
        matrix, bias = inputs.normal(product.outputs, hidden) * hidden**-0.5, inputs.normal(product.outputs)
        x, tile = inputs.buffer(len(qkv), hidden), backend.default_tile(product, len(qkv))
        backend.linear_rope(x, backend.pack(product, matrix, bias), qkv, tile, shape, *rotation)
    else:
        backend.rope_write(shape, qkv, *rotation)
    return [qkv[layout.positions >= 0, : shape.heads * size], cache.keys, cache.values]


def attention(
    inputs: CaseInputs,
    shape: AttentionShape,
    positions: list[list[int]] = _PADDED,
    page_size: int = 16,
    offset: int = 0,
    paths: Paths = "pages",
    tile: Tile | None = None,
) -> list[Tensor]:
    layout, slots = inputs.layout(positions, page_size, offset, paths)
    size = len(layout.positions), shape.heads * shape.head_dim
    cache, queries, out = random_cache(inputs, shape, slots), inputs.buffer(*size), inputs.buffer(*size)
    tile = tile or inputs.backend.default_tile(shape, size[0])
    inputs.backend.attention(shape, queries, layout, cache, out, tile)
    return [out]


def copy_slots(inputs: CaseInputs, head_dim: int, planes: int = 37) -> list[Tensor]:
    kv = TORCH_TYPES[inputs.backend.numerics.kv]
    storage = inputs.place(inputs.normal(planes, 12, head_dim).to(kv))
    history = inputs.place(inputs.integers(999, 12))
    moves = torch.tensor([[11, -1, 0, 7, 7, -1], [3, 4, 10, 1, 2, 2**30]], dtype=torch.int32)
    inputs.backend.copy_slots(storage, history, inputs.place(moves[0]), inputs.place(moves[1]))
    return [storage, history]
