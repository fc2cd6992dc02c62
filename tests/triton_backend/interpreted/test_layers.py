from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from ssd_kernels.errors import InvalidTile
from ssd_kernels.operands import BatchLayout, HeadNorm, LayerCache
from ssd_kernels.profiling import check_case, layer_cases
from ssd_kernels.tiles import AttentionShape, LinearShape
from support.interpreter import guarded_weight, make_cache, make_rows, order_products, own_slots

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def close(actual, expected, tolerance=None):
    tolerance = tolerance or TOLERANCE[actual.dtype]
    assert_close(actual.float(), expected.float(), rtol=tolerance, atol=tolerance)


def pack_both(ours, oracle, guarded, shape, biased=False):
    count = shape.outputs * (1 + shape.gated)
    matrix, bias = (
        torch.randn(count, shape.inputs) * shape.inputs**-0.5,
        torch.randn(count) if biased else None,
    )
    return guarded_weight(guarded, ours.pack(shape, matrix, bias)), oracle.pack(shape, matrix, bias)


@pytest.mark.parametrize(
    ("activations", "shape", "rows", "biased", "tile"),
    [
        ("fp32", LinearShape(50, 70, "fp32"), 1, True, {}),
        ("fp32", LinearShape(70, 33, "bf16", gated=True), 19, True, {"splits": 4, "block_m": 16}),
        ("bf16", LinearShape(530, 65, "bf16"), 8, False, {}),
        ("bf16", LinearShape(96, 67, "bf16", gated=True), 17, False, {"splits": 16, "block_n": 128}),
        ("bf16", LinearShape(16, 515, "bf16", gated=True), 1, True, {}),  # packed in two pieces
        ("fp32", LinearShape(90, 9, "fp32"), 2, False, {"splits": 8}),  # six splits, added four at a time
        ("bf16", LinearShape(40, 20, "fp16"), 2, False, {}),
        ("fp16", LinearShape(130, 64, "fp16"), 131, True, {"splits": 2}),
        ("bf16", LinearShape(300, 35, "int8", gated=True), 3, True, {"splits": 2}),
        ("fp16", LinearShape(129, 5, "int8"), 4, False, {}),
        ("bf16", LinearShape(48, 150, "bf16", gated=True), 5, True, {"cublas": 1}),
        ("fp16", LinearShape(48, 30, "fp16"), 2, False, {"cublas": 1}),
        ("fp32", LinearShape(40, 33, "fp32", gated=True, activation="gelu"), 3, True, {"splits": 2}),
        ("fp16", LinearShape(48, 30, "fp16", gated=True, activation="gelu"), 2, False, {"cublas": 1}),
    ],
)
def test_linear(backends, guarded, activations, shape, rows, biased, tile):
    ours, oracle = backends(activations, deterministic=not tile.get("cublas"))
    weight, plain = pack_both(ours, oracle, guarded, shape, biased)
    x, expected = torch.randn(rows, shape.inputs), torch.empty(rows, shape.outputs)
    oracle.linear(x, plain, expected, {})
    for dtype, gap in ((torch.float32, 0), (ours.buffer_type, 3)):
        out = guarded.output(rows, shape.outputs, dtype=dtype, gap=gap)
        ours.linear(guarded(x.to(dtype), gap), weight, out, {**ours.default_tile(shape, rows), **tile})
        close(out, expected)


def test_cublas_is_no_candidate_where_the_order_of_sums_is_fixed(backends, guarded):
    ours, oracle = backends("bf16")
    shape = LinearShape(16, 16, "bf16")
    weight, _ = pack_both(ours, oracle, guarded, shape)
    with pytest.raises(InvalidTile, match="cublas=1"):
        ours.linear(
            torch.ones(1, 16), weight, torch.ones(1, 16), {**ours.default_tile(shape, 1), "cublas": 1}
        )


@pytest.mark.parametrize("form", ["bf16", "int8"])
@pytest.mark.parametrize("scale", [1, 5376**0.5])
def test_embed_gives_zeros_outside_its_shard(backends, guarded, form, scale):
    ours, oracle = backends()
    table, plain = pack_both(ours, oracle, guarded, LinearShape(1030, 9, form))
    tokens = guarded(torch.tensor([9, 10, 14, 18, 19], dtype=torch.int32))
    out, expected = guarded.output(5, 1030, gap=1), torch.empty(5, 1030)
    ours.embed(table, tokens, out, first_token=10, scale=scale)
    oracle.embed(plain, tokens, expected, first_token=10, scale=scale)
    assert torch.equal(out, expected)


@pytest.mark.parametrize(("activations", "count", "first"), [("fp32", 1, True), ("bf16", 4, False)])
def test_add_rms_norm_adds_in_rank_order(backends, guarded, activations, count, first):
    ours, oracle = backends(activations)
    parts, gain = guarded(torch.randn(count, 3, 100)), guarded(torch.randn(100))
    wanted_residual = torch.full((3, 100), float("nan")) if first else torch.randn(3, 100)
    residual, out = guarded(wanted_residual, 2), guarded.output(3, 100, dtype=ours.buffer_type, gap=5)
    expected = torch.empty(3, 100)
    ours.add_rms_norm(parts, residual, gain, 0.01, out, first=first)
    oracle.add_rms_norm(parts, wanted_residual, gain, 0.01, expected, first=first)
    assert torch.equal(residual, wanted_residual)
    close(out, expected)


@pytest.mark.parametrize("first", [False, True])
def test_a_norm_before_the_residual(backends, first):
    case = partial(layer_cases.add_rms_norm, hidden=100, parts=2, first=first, rows=2, post_norm=True)
    assert check_case(backends()[0], case) < 1e-6


@pytest.mark.parametrize(
    ("activations", "shape", "normed", "layout"),
    [
        ("fp32", AttentionShape(14, 2, 24), True, ([[-1, 4, 5], [-1, -1, -1], [0, 1, 2]], 5)),
        ("bf16", AttentionShape(4, 1, 32), False, ([[15, -1], [16, 3]], 16, 3, True)),
        ("fp16", AttentionShape(2, 2, 16), True, ([[14], [15]], 16, 1)),
    ],
)
def test_rope_write_and_note_tokens(backends, guarded, activations, shape, normed, layout):
    ours, oracle = backends(activations)
    rows = make_rows(guarded, *layout)
    cache, count = make_cache(guarded, shape, rows, activations), len(rows.positions)
    wanted = torch.randn(count, (shape.heads + 2 * shape.kv_heads) * shape.head_dim).to(ours.buffer_type)
    wanted_cache = LayerCache(cache.keys.clone(), cache.values.clone())
    qkv, rope = guarded(wanted, 7), guarded(torch.randn(20, shape.head_dim))
    norm = HeadNorm(*(guarded(torch.randn(shape.head_dim)) for _ in "qk"), 0.1) if normed else None
    ours.rope_write(shape, qkv, rows, rope, cache, norm)
    oracle.rope_write(shape, wanted, rows, rope, wanted_cache, norm)
    close(qkv, wanted)
    close(cache.keys.nan_to_num(99), wanted_cache.keys.nan_to_num(99))
    assert torch.equal(cache.values.nan_to_num(99), wanted_cache.values.nan_to_num(99))

    tokens, history = (
        guarded(torch.arange(count, dtype=torch.int32)),
        guarded.output(cache.keys.shape[1], dtype=torch.int32),
    )
    wanted_history = history.clone()
    ours.record_tokens(tokens, rows, history)
    oracle.record_tokens(tokens, rows, wanted_history)
    assert torch.equal(history, wanted_history)


SMALL = {"block_m": 16, "block_n": 16, "splits": 2}


def attend(backend, guarded, shape, queries, rows, cache, tile):
    out = guarded.output(*queries.shape, dtype=queries.dtype, gap=3)
    backend.attention(shape, queries, rows, cache, out, {**backend.default_tile(shape, len(queries)), **tile})
    return out


@pytest.mark.parametrize(
    ("types", "shape", "layout", "tile"),
    [
        pytest.param(["fp32"], AttentionShape(2, 2, 16), ([[0], [15], [16]], 16), SMALL, id="page edges"),
        pytest.param(["bf16"], AttentionShape(4, 1, 64), ([[198], [-1], [62]], 16, 1), {}, id="decode"),
        pytest.param(
            ["fp16"], AttentionShape(7, 1, 24), ([[-1, 31, 32], [46, 47, 48]], 5), SMALL, id="verify"
        ),
        pytest.param(["fp32", "bf16"], AttentionShape(2, 1, 8), ([range(9, 20)], 3), SMALL, id="prefill"),
        pytest.param(
            ["fp32"],
            AttentionShape(6, 2, 16),
            ([[47, -1, 49, 46, 48, 30], [1, 2, 1, 0, -1, -1]], 7, 2, True),
            SMALL,
            id="branches",
        ),
        pytest.param(
            ["bf16"], AttentionShape(2, 1, 16), ([[64, 63, 65]], 16, 0, True), {}, id="fresh branches"
        ),
    ],
)
def test_attention(backends, guarded, types, shape, layout, tile):
    ours, oracle = backends(*types)
    rows = make_rows(guarded, *layout)
    cache = make_cache(guarded, shape, rows, types[-1])
    queries = guarded(
        (2 * torch.randn(len(rows.positions), shape.heads * shape.head_dim)).to(ours.buffer_type), 9
    )
    close(*(attend(each, guarded, shape, queries, rows, cache, tile) for each in (ours, oracle)))


def test_a_row_gets_the_same_bits_in_decode_in_prefill_and_on_a_branch(backends, guarded, monkeypatch):
    """This pins the order in which keys are taken. The interpreter cannot speak for a GPU's instructions."""
    order_products(monkeypatch)
    (ours, _), shape = backends(), AttentionShape(2, 1, 16)
    prefill = make_rows(guarded, [range(44, 53)], 16)
    cache, queries = make_cache(guarded, shape, prefill, "fp32"), torch.randn(9, 32)
    expected = attend(ours, guarded, shape, queries, prefill, cache, SMALL)[5]  # position 49
    decode = replace(prefill, width=1, positions=prefill.positions[5:6])
    assert torch.equal(attend(ours, guarded, shape, queries[5:6], decode, cache, SMALL)[0], expected)

    forks = guarded(torch.tensor([20, 47], dtype=torch.int32))
    scratch = own_slots(guarded, forks, cache.keys.shape[1] - 8, 4)
    paged = [int(prefill.block_tables[0, position // 16]) * 16 + position % 16 for position in (47, 48, 49)]
    for pool in (cache.keys, cache.values):
        pool[:, -4:-1], pool[:, paged] = pool[:, paged], 50.0
    branch = BatchLayout(2, forks, prefill.block_tables, 16, 2, scratch)
    assert torch.equal(attend(ours, guarded, shape, queries[4:6], branch, cache, SMALL)[1], expected)
