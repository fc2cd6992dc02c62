"""Routing and the experts' products: true to the reference, and with the bits of a dense product."""

import itertools
from functools import partial

import pytest
import torch

from ssd_kernels.formats import ROUNDED
from ssd_kernels.numerics import Numerics
from ssd_kernels.operands import BatchLayout
from ssd_kernels.profiling import check_case, layer_cases
from ssd_kernels.reference import ReferenceBackend
from ssd_kernels.tiles import ExpertsShape
from support.cpu_backends import cpu_backend, every_instruction_set


def routed(backend, logits, active, positions=None):
    rows, experts = logits.shape
    positions = torch.tensor(positions or [0] * rows, dtype=torch.int32)
    routing = backend.empty_routing(rows, experts, active)
    backend.route(logits, BatchLayout(rows, positions, positions[:1, None], 16), routing)
    return routing


@every_instruction_set
@pytest.mark.parametrize(("experts", "active"), [(1, 1), (8, 2), (5, 5), (130, 8), (512, 32)])
def test_routing_matches_the_reference(instructions, experts, active):
    backend = cpu_backend(instructions)
    for positions, normalise in itertools.product(([[3]], [[-1, -1]], [[*range(70)]]), (True, False)):
        case = partial(layer_cases.route, experts=experts, active=active, positions=positions)
        assert check_case(backend, partial(case, normalise=normalise)) < 1e-6


@pytest.mark.parametrize("backend", [cpu_backend, lambda: ReferenceBackend(Numerics("reference"))])
def test_ties_go_to_the_lowest_padding_to_none_and_a_nan_stays_in_its_row(backend):
    logits = torch.tensor([[1.0, 5, 1, 1], [9, 9, 9, 9], [0, 1, torch.nan, 2], [torch.nan] * 4])
    routing = routed(backend(), logits, 2, [7, -1, 0, 0])
    assert routing.experts.tolist() == [[1, 0], [-1, -1], [2, 3], [0, 1]]
    assert routing.starts.tolist() == [0, 2, 4, 5, 6] and routing.choices[:6].tolist() == [1, 6, 0, 7, 4, 5]
    assert routing.weights[:2].flatten().tolist() == pytest.approx([0.98201379, 0.01798621, 0, 0])
    assert routing.weights[2:].isnan().all()


@every_instruction_set
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("form", ["bf16", "fp8-g128-fp32", *ROUNDED.values()])
def test_each_choice_has_the_bits_of_a_dense_product_whatever_the_tile(instructions, form, gated):
    backend, shape = cpu_backend(instructions), ExpertsShape(1100, 70, form, gated, experts=6, active=2)
    generator = torch.Generator().manual_seed(0)
    matrices = torch.randn(6, shape.weight_rows, 1100, generator=generator) / 33
    weight, rows = backend.pack_experts(shape, matrices), 29
    routing = routed(backend, torch.randn(rows, 6, generator=generator) + torch.arange(6), 2)
    x = torch.randn(rows if gated else 2 * rows, 1100, generator=generator)

    expected, dense = torch.empty(2 * rows, 70), [backend.pack(shape.expert, each) for each in matrices]
    for choice, expert in enumerate(routing.experts.flatten().tolist()):
        row = x[choice // 2 if gated else choice, None]
        backend.linear(row, dense[expert], expected[choice, None], backend.default_tile(shape.expert, 1))
    for block, panels in itertools.product((1, 3, 6), backend.tile_choices(shape)["panels"]):
        tile = {"rows": block, "panels": panels, "depth": 256, "prefetch": 512}
        if not backend.tile_problem(shape, rows, tile):
            backend.expert_linear(x, weight, routing, out := torch.empty_like(expected), tile)
            assert torch.equal(out, expected)


def test_an_expert_that_no_row_chose_is_not_multiplied():
    backend, shape = cpu_backend(), ExpertsShape(64, 32, "bf16", gated=True, experts=4, active=1)
    matrices = torch.ones(4, 64, 64).index_fill(0, torch.tensor([0, 3]), torch.nan)
    routing = routed(backend, torch.eye(4)[[1, 0, 2]], 1, [0, -1, 1])
    out, weight = torch.full((3, 32), -1.0), backend.pack_experts(shape, matrices)
    backend.expert_linear(torch.ones(3, 64), weight, routing, out, backend.default_tile(shape, 3))
    assert routing.starts.diff().tolist() == [0, 1, 1, 0] and out[:, 0].tolist() == [4096, -1, 4096]


def test_a_routing_for_other_experts_is_refused():
    backend, shape = cpu_backend(), ExpertsShape(32, 16, "bf16", experts=2, active=1)
    weight, routing = backend.pack_experts(shape, torch.ones(2, 16, 32)), routed(backend, torch.eye(3), 1)
    with pytest.raises(ValueError, match="1 of 3 experts"):
        backend.expert_linear(torch.ones(3, 32), weight, routing, torch.ones(3, 16), {})
