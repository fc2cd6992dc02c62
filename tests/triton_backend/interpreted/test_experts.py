"""Routing, the experts' products and their sum."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from triton.runtime.interpreter import interpreter_builder

from ssd_kernels.operands import BatchLayout, Routing
from ssd_kernels.profiling import check_case, layer_cases
from ssd_kernels.tiles import ExpertsShape
from ssd_kernels.triton import experts
from support.interpreter import guarded_weight, order_products, same_bits

INF, NAN = torch.inf, torch.nan


def routed(backend, guarded, logits, active, positions=None, normalise=True):
    positions = torch.tensor(positions or [0] * len(logits), dtype=torch.int32)
    blank = backend.empty_routing(*logits.shape, active)
    routing = Routing(*(guarded.output(*each.shape, dtype=each.dtype) for each in vars(blank).values()))
    layout = BatchLayout(1, guarded(positions), positions[:, None], 16)
    backend.route(guarded(logits, 3), layout, routing, normalise=normalise)
    return routing


def choosing(oracle, guarded, shape, chosen):
    """Returns the routing of rows that choose these experts. A row that chooses none is padding."""
    logits = torch.zeros(len(chosen), shape.experts)
    for row, own in zip(logits, chosen, strict=True):
        row[own] = 1
    return routed(oracle, guarded, logits, shape.active, [0 if own else -1 for own in chosen])


@pytest.mark.parametrize("normalise", [True, False])
def test_routing_of_ties_infinities_and_nans_is_the_references(backends, guarded, normalise):
    logits = torch.tensor(
        [
            [-0.0, 0.0, -0.0, 0.0, -1e-40],
            [-INF, -INF, -INF, -INF, -3],
            [1, NAN, 9, -NAN, INF],
            [NAN] * 5,
            [NAN] * 5,  # padding
            [-200, 300, 299, -1, -2],
        ]
    )
    found, expected = (
        routed(each, guarded, logits, 3, [0, 0, 0, 0, -1, 0], normalise) for each in backends()
    )
    assert_close(vars(found), vars(expected), equal_nan=True)


def test_choices_are_sorted_across_blocks(backends, monkeypatch):
    monkeypatch.setattr(experts, "_FEW_CHOICES", 2)
    assert check_case(backends()[0], partial(layer_cases.route, experts=6, active=3)) < 1e-6


@pytest.mark.parametrize(
    ("activations", "shape", "tile"),
    [
        ("fp32", ExpertsShape(70, 33, "fp32", True, activation="gelu", experts=3, active=2), {"splits": 2}),
        ("bf16", ExpertsShape(70, 67, "int8", experts=3, active=2), {}),
        (
            "fp16",
            ExpertsShape(70, 9, "fp8-g32-fp32", True, experts=3, active=2),
            {"block_k": 32, "splits": 4},
        ),
        ("bf16", ExpertsShape(96, 7, "int4-g32-fp16-z", experts=3, active=2), {}),
    ],
)
def test_a_choice_has_the_bits_of_linear_with_its_expert(
    backends, guarded, monkeypatch, activations, shape, tile
):
    """The first expert's 17 choices take two blocks, so that the grid has none to spare."""
    order_products(monkeypatch)
    ours, oracle = backends(activations)
    routing = choosing(oracle, guarded, shape, [[0, 2], [], *[[0, 1]] * 16])
    matrices, flat = torch.randn(3, shape.weight_rows, shape.inputs) / 8, routing.experts.flatten()
    weight, shared = guarded_weight(guarded, ours.pack_experts(shape, matrices)), 1 + shape.gated
    x = guarded(torch.randn(len(flat) // shared, shape.inputs).to(ours.buffer_type), 5)
    tile = {**ours.default_tile(shape, 1), **tile}
    expected = torch.full((len(flat), shape.outputs), NAN)
    for index, matrix in enumerate(matrices):
        own = expected[flat == index]
        inputs, plain = x.repeat_interleave(shared, 0)[flat == index], ours.pack(shape.expert, matrix)
        ours.linear(inputs, plain, own, {**tile, "cublas": 0})
        expected[flat == index] = own
    assert expected[flat >= 0].isfinite().all()
    for serial in range(1 + (tile["splits"] > 1)):
        out = guarded.output(*expected.shape, gap=1)
        ours.expert_linear(x, weight, routing, out, {**tile, "serial": serial})
        assert same_bits(out, expected)


def test_a_chosen_expert_is_read_once_and_no_other_at_all(backends, guarded, monkeypatch):
    (ours, oracle), shape = backends(), ExpertsShape(48, 70, "fp32", experts=6, active=2)
    routing = choosing(oracle, guarded, shape, [[1, 4], [], [4, 5], [1, 4]])
    weight, load, read = (
        ours.pack_experts(shape, torch.ones(6, 70, 48)),
        interpreter_builder.create_masked_load,
        [],
    )

    def noting(pointers, mask, *others):
        read.extend(pointers.data[mask.data].tolist())
        return load(pointers, mask, *others)

    monkeypatch.setattr(interpreter_builder, "create_masked_load", noting)
    ours.expert_linear(torch.ones(8, 48), weight, routing, torch.ones(8, 70), ours.default_tile(shape, 4))
    places = (torch.tensor(read) - weight.data.data_ptr()) // 4
    counts = places[(places >= 0) & (places < shape.weights)].bincount().view(6, -1)
    assert [each.unique().tolist() for each in counts] == [[0], [1], [0], [0], [1], [1]]


def test_a_step_of_padding_writes_no_product_and_sums_to_zeros(backends, guarded):
    (ours, _), shape = backends(), ExpertsShape(16, 520, "fp32", experts=4, active=2)
    routing = routed(ours, guarded, torch.randn(2, 4), 2, [-1, -1])
    weight, products = ours.pack_experts(shape, torch.ones(4, 520, 16)), guarded.output(4, 520, gap=1)
    ours.expert_linear(torch.ones(4, 16), weight, routing, products, ours.default_tile(shape, 2))
    ours.sum_experts(products, routing, out := guarded.output(2, 520, gap=2))
    assert products.isnan().all() and not out.any()


def test_the_sum_matches_the_reference(backends):
    assert check_case(backends()[0], partial(layer_cases.sum_experts, hidden=520, active=3)) < 1e-6
