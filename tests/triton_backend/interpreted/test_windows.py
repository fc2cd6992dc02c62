"""Attention under a sliding window."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from ssd_kernels.profiling import check_case, layer_cases
from ssd_kernels.tiles import AttentionShape
from ssd_kernels.triton.programs import attention
from ssd_kernels.triton.tiling import Merge
from support.interpreter import make_cache, make_rows, order_products, same_bits
from support.trees import TREES, Forest

SHAPE = AttentionShape(3, 1, 16, window=21)


def attend(backend, queries, rows, cache, **tile):
    out = torch.full_like(queries, torch.nan)
    backend.attention(
        SHAPE, queries, rows, cache, out, {**backend.default_tile(SHAPE, 1), "splits": 2, **tile}
    )
    return out


@pytest.mark.parametrize(
    "case",
    [
        partial(layer_cases.attention, shape=AttentionShape(1, 1, 96, 17), positions=[[15, 16, 17, 32, 33]]),
        partial(layer_cases.attention, shape=AttentionShape(2, 1, 256, 1), positions=[[0], [-1], [48]]),
        partial(
            layer_cases.attention,
            shape=replace(SHAPE, window=3),
            positions=[[62, 29]],
            offset=3,
            paths="branches",
        ),
    ],
    ids=["edges", "itself alone", "inside a branch"],
)
def test_it_matches_the_reference(backends, case):
    assert check_case(backends()[0], case) < 1e-5


@pytest.mark.parametrize("window", [2, 21])
def test_a_tree_has_the_bits_of_its_paths_in_pages(backends, guarded, monkeypatch, window):
    order_products(monkeypatch)
    (ours, _), shape = backends(), replace(SHAPE, window=window)
    tile = {**ours.default_tile(shape, 1), "splits": 2}
    expected = Forest(ours, shape, TREES[:1], tile).in_pages()
    assert Forest(ours, shape, TREES[:1], tile, guarded).packed() == expected


def test_a_row_has_the_same_bits_beside_rows_whose_windows_start_blocks_earlier(
    backends, guarded, monkeypatch
):
    order_products(monkeypatch)
    (ours, _), rows = backends(), make_rows(guarded, [[5, 100, 60]], 16)
    cache, queries = make_cache(guarded, SHAPE, rows, "fp32"), torch.randn(3, 48)
    alone = attend(ours, queries[1:2], replace(rows, width=1, positions=rows.positions[1:2]), cache)
    assert all(same_bits(attend(ours, queries, rows, cache, merge=merge)[1:2], alone) for merge in Merge)


def test_nothing_before_the_window_is_read_or_multiplied(backends, guarded, monkeypatch):
    (ours, oracle), rows = backends(), make_rows(guarded, [[-1, 200, 201]], 16)  # it starts at 180
    cache, queries, products = make_cache(guarded, SHAPE, rows, "fp32"), torch.randn(3, 48), []
    expected, dot = attend(oracle, queries, rows, cache), attention.dot
    cache.values[:, int(rows.block_tables[0, 11]) * 16 :][:, :4] = torch.nan
    rows.block_tables[0, :11] = 0
    monkeypatch.setattr(attention, "dot", lambda *operands: products.append(1) or dot(*operands))
    torch.testing.assert_close(attend(ours, queries, rows, cache), expected)
    assert len(products) == 2 * 2
