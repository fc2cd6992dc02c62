"""Each fused op beside the plain ops whose bits it must give. A function returns how many values differ."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.peers import SLOTS, PeerBuffers
from ssd_kernels.profiling.inputs import CaseInputs
from ssd_kernels.profiling.layer_cases import random_cache
from ssd_runtime.models.shapes import ModelShapes
from ssd_tune.selftest.scope import CAPACITY, differing_bits

_EPS = 1e-5


def rope_differences(backend: Backend, shapes: ModelShapes, rows: int) -> int:
    product, heads = shapes.layer["qkv"], shapes.attention

    def results(linear_rope: Callable[..., None]) -> list[Tensor]:
        inputs = CaseInputs(backend, backend.buffer_type, seed=0)
        weight = backend.pack(
            product, inputs.normal(product.outputs, product.inputs), inputs.normal(product.outputs)
        )
        layout, slots = inputs.layout([list(range(rows))], CAPACITY.page_size)
        cache, rope = random_cache(inputs, heads, slots), inputs.place(inputs.normal(rows, heads.head_dim))
        x, qkv = inputs.buffer(rows, product.inputs), inputs.buffer(rows, product.outputs)
        linear_rope(backend, x, weight, qkv, backend.default_tile(product, rows), heads, layout, rope, cache)
        return [qkv[:, : shapes.layer["output"].inputs], cache.keys, cache.values]

    return sum(map(differing_bits, results(type(backend).linear_rope), results(Backend.linear_rope)))


def reduction_differences(backend: Backend, ranks: int, rows: int, hidden: int) -> int:
    """Plays every rank on one device, in turn. All but the last are told to stop waiting for the others."""
    inputs, wrong = CaseInputs(backend, backend.buffer_type, seed=0), 0
    blocks = [backend.zeros((PeerBuffers.nbytes(rows, hidden),), torch.uint8) for _ in range(ranks)]
    addresses = torch.tensor([block.data_ptr() for block in blocks], device=backend.device)
    stop, go = (torch.tensor([value], dtype=torch.int32, pin_memory=addresses.is_cuda) for value in (1, 0))
    peers = [PeerBuffers(rank, block, addresses, stop) for rank, block in enumerate(blocks)]
    peers[-1] = replace(peers[-1], stop=go)
    weight, post_weight = (inputs.place(inputs.normal(hidden)) for _ in range(2))
    spare, found, expected = ((inputs.matrix(rows, hidden), inputs.buffer(rows, hidden)) for _ in range(3))
    for turn in range(2 * SLOTS):
        parts, slot = inputs.place(inputs.normal(ranks, rows, hidden)), turn % SLOTS
        first, post = turn == 0, post_weight if turn % 2 else None
        for rank, part in zip(peers, parts, strict=True):
            rank.part(slot, rows, hidden).copy_(part)
            residual, out = found if rank is peers[-1] else spare
            backend.reduce_rms_norm(rank, slot, residual, weight, _EPS, out, first=first, post_norm=post)
        backend.add_rms_norm(parts, expected[0], weight, _EPS, expected[1], first=first, post_norm=post)
        wrong += sum(map(differing_bits, found, expected))
    return wrong
