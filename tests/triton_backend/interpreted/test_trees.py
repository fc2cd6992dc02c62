"""Trees, packed steps, and the ops that grow a tree and keep its accepted path."""

from functools import partial

import pytest
import torch

from ssd_kernels.operands import BatchLayout
from ssd_kernels.profiling import check_case, layer_cases, sampling_cases
from ssd_kernels.tiles import AttentionShape
from ssd_kernels.triton.programs import attention
from ssd_kernels.triton.tiling import Merge
from support.interpreter import order_products, same_bits
from support.trees import CHAINS, TREES, Forest, int32

SHAPE = AttentionShape(3, 1, 16)  # a tile of 16 pairs ends inside a row


@pytest.mark.parametrize(
    ("requests", "merges"), [(TREES, Merge), (CHAINS, [Merge.LAST_PROGRAM])], ids=["trees", "chains"]
)
def test_a_packed_step_has_the_bits_of_its_paths_in_pages(backends, guarded, monkeypatch, requests, merges):
    order_products(monkeypatch)
    ours, _ = backends()
    tile = {**ours.default_tile(SHAPE, 1), "splits": 2}
    expected = Forest(ours, SHAPE, requests, tile).in_pages()
    for merge in merges:
        assert Forest(ours, SHAPE, requests, {**tile, "merge": merge}, guarded).packed() == expected


def test_only_rows_with_scratch_keys_have_passes_of_their_own(backends, monkeypatch):
    (ours, _), shape, products = backends(), AttentionShape(1, 1, 16), []
    dot, tile = attention.dot, {**ours.default_tile(shape, 1), "splits": 1}
    monkeypatch.setattr(attention, "dot", lambda *operands: products.append(1) or dot(*operands))
    Forest(ours, shape, [(40, 6, [-1, 0, 1, 2, 3, 4, 0])], tile).packed()
    assert len(products) == 2 * (3 + 1)  # three blocks for all the rows, and the last again for the branch


@pytest.mark.parametrize(
    "case",
    [
        partial(layer_cases.attention, shape=SHAPE, positions=[[1], *[[]] * 31, [2, 0], [3] * 12]),
        partial(layer_cases.rope_write, shape=SHAPE, positions=layer_cases.PACKED, norm=True, paths="tree"),
        partial(layer_cases.copy_slots, head_dim=24),
        partial(sampling_cases.damp_top, vocabulary=50, paths="tree"),
        partial(sampling_cases.reject, vocabulary=50, paths="tree"),
        partial(sampling_cases.top_tokens, vocabulary=5, count=6),
    ],
    ids=lambda case: case.func.__name__,
)
def test_the_other_ops_match_the_reference(backends, case):
    assert check_case(backends()[0], case) < 1e-5


def test_top_tokens_across_chunks_depend_on_neither_count_nor_rows(backends, guarded):
    def top(backend, scores, count):
        layout = BatchLayout(len(scores), int32([0] * len(scores)), int32([[0]]), 16)
        size = len(scores), count
        tokens, logprobs = guarded.output(*size, dtype=torch.int32), guarded.output(*size)
        backend.top_tokens(guarded(scores, 3), layout, tokens, logprobs)
        return tokens, logprobs

    (ours, oracle), scores = backends(), torch.randn(3, 8200).round()  # with ties
    scores[1, 4096:4128] += 9  # the best all lie in one chunk
    scores[2, :8197] = -torch.inf
    (tokens, logprobs), expected = top(ours, scores, 32), top(oracle, scores, 32)
    assert torch.equal(tokens, expected[0])
    torch.testing.assert_close(logprobs, expected[1])
    few, their_logprobs = top(ours, scores[1:2], 3)
    assert torch.equal(few[0], tokens[1, :3]) and same_bits(their_logprobs[0], logprobs[1, :3])
