"""RoPE and attention: true to the reference, and the same bits wherever a key lies."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch

from ssd_kernels.operands import BatchLayout, LayerCache, Scratch
from ssd_kernels.profiling import check_case, layer_cases
from ssd_kernels.profiling.inputs import CaseInputs
from ssd_kernels.tiles import AttentionShape
from support.cpu_backends import cpu_backend, every_instruction_set
from support.trees import CHAINS, TREES, Forest

every_kv_type = pytest.mark.parametrize("kv", ["fp32", "bf16", "fp16"])
SHAPES = [AttentionShape(*sizes) for sizes in ((1, 1, 2), (4, 4, 64), (7, 1, 22), (6, 2, 80), (16, 2, 128))]
WINDOWED = [AttentionShape(6, 2, 22, window) for window in (1, 3, 37)]


def attend(backend, shape, queries, rows, cache, tile=None):
    out = torch.full_like(queries, torch.nan)
    backend.attention(shape, queries, rows, cache, out, tile or backend.default_tile(shape, len(queries)))
    return out


@every_instruction_set
@every_kv_type
def test_attention_matches_the_reference(instructions, kv):
    backend = cpu_backend(instructions, kv=kv)
    layouts = [
        {},
        {"positions": [[0], [15], [-1], [16], [63], [64], [600]]},
        {"positions": [[*range(50, 69), -1]], "page_size": 7},
        {"positions": [[3, 4]], "page_size": 1, "offset": 3},
        {"positions": [[-1, -1]]},
        {
            "positions": [[0, 63, -1, 60, 64], [5, 5, 6, 8, 7]],
            "page_size": 2,
            "offset": 4,
            "paths": "branches",
        },
        {"positions": [[0, 0]], "offset": 70, "paths": "branches"},
        {"positions": layer_cases.PACKED},
        {"positions": layer_cases.PACKED, "page_size": 3, "offset": 1, "paths": "tree"},
    ]
    for shape, layout in itertools.product(SHAPES + WINDOWED, layouts):
        assert check_case(backend, partial(layer_cases.attention, shape=shape, **layout)) < 5e-6, (
            shape,
            layout,
        )


@every_instruction_set
@every_kv_type
def test_rope_matches_the_reference(instructions, kv):
    backend, last_place = cpu_backend(instructions, kv=kv), {"fp32": 1e-6, "bf16": 2**-7, "fp16": 2**-10}[kv]
    for shape, norm, paths in itertools.product(SHAPES, (False, True), ("pages", "branches", "tree")):
        case = partial(layer_cases.rope_write, shape=shape, norm=norm, paths=paths)
        assert check_case(backend, case) < last_place, shape


@every_instruction_set
@every_kv_type
@pytest.mark.parametrize("shape", SHAPES[1:4] + WINDOWED[1:], ids=lambda shape: shape.key)
def test_bits_depend_on_neither_rows_nor_tile_nor_threads(instructions, kv, shape):
    alone, team = (cpu_backend(instructions, kv=kv, threads=n) for n in (1, 4))
    inputs = CaseInputs(team, torch.float32, seed=0)
    layout, slots = inputs.layout([list(range(110, 140))], 16)
    cache, queries = (
        layer_cases.random_cache(inputs, shape, slots),
        inputs.normal(30, shape.heads * shape.head_dim),
    )
    singles = [replace(layout, width=1, positions=position[None]) for position in layout.positions]
    expected = torch.cat(
        [attend(alone, shape, q[None], row, cache) for q, row in zip(queries, singles, strict=True)]
    )
    batch = replace(layout, width=3, block_tables=layout.block_tables.repeat(10, 1))
    assert torch.equal(attend(team, shape, queries, batch, cache), expected)
    default = team.default_tile(shape, 30)
    for name, values in team.tile_choices(shape).items():
        for value in values:
            assert torch.equal(
                attend(team, shape, queries, layout, cache, {**default, name: value}), expected
            )


@every_instruction_set
@every_kv_type
@pytest.mark.parametrize("offset", [0, 3, 17])
@pytest.mark.parametrize("window", [0, 11])
def test_a_branch_has_the_bits_of_the_same_keys_in_pages(instructions, kv, offset, window):
    backend, shape, forks = (
        cpu_backend(instructions, kv=kv),
        AttentionShape(6, 2, 64, window),
        [61, 62, 64, 0, 65, 61],
    )
    inputs, table = CaseInputs(backend, torch.float32, seed=1), torch.arange(8, dtype=torch.int32)[None]
    cache, queries = layer_cases.random_cache(inputs, shape, 128 + 6 * 20), inputs.normal(6, 384)
    starts = torch.tensor(forks, dtype=torch.int32)
    branches = BatchLayout(6, starts, table, 16, offset, Scratch.consecutive(starts, 128, 20))
    together = attend(backend, shape, queries, branches, cache)
    for row, fork in enumerate(forks):
        paged = LayerCache(cache.keys.clone(), cache.values.clone())
        for part in (paged.keys, paged.values):
            part[:, fork : fork + offset + 1] = part[:, 128 + 20 * row :][:, : offset + 1]
        plain = BatchLayout(1, torch.tensor([fork + offset], dtype=torch.int32), table, 16)
        assert torch.equal(attend(backend, shape, queries[row, None], plain, paged)[0], together[row])


@every_instruction_set
@pytest.mark.parametrize("requests", [TREES, CHAINS], ids=["trees", "chains"])
@pytest.mark.parametrize("window", [0, 2, 19])
def test_a_packed_step_has_the_bits_of_its_paths_in_pages(instructions, requests, window):
    backend, shape = cpu_backend(instructions, kv="bf16"), AttentionShape(6, 2, 22, window)
    expected = Forest(backend, shape, requests).in_pages()
    for queries in backend.tile_choices(shape)["queries"]:
        tile = {**backend.default_tile(shape, 1), "queries": queries}
        assert Forest(backend, shape, requests, tile).packed() == expected


def test_a_packed_step_whose_tables_are_too_short_is_refused():
    backend, shape = cpu_backend(), SHAPES[0]
    inputs = CaseInputs(backend, torch.float32, seed=0)
    layout, slots = inputs.layout(layer_cases.PACKED, 16, paths="tree")
    cache, queries = layer_cases.random_cache(inputs, shape, slots), inputs.normal(len(layout.positions), 2)
    for fault in (
        {"width": 2},
        {"packing": replace(layout.packing, starts=layout.packing.starts[1:])},
        {"scratch": replace(layout.scratch, slots=layout.scratch.slots[1:])},
    ):
        with pytest.raises(ValueError, match=r"expected|whole requests"):
            attend(backend, shape, queries, replace(layout, **fault), cache)


@every_kv_type
def test_copied_slots_match_the_reference(kv):
    case = partial(layer_cases.copy_slots, head_dim=22, planes=700)  # enough for several threads
    assert check_case(cpu_backend(kv=kv), case) == 0


@every_instruction_set
def test_slots_and_pages_that_no_row_sees_are_never_read(instructions):
    backend, shape = cpu_backend(instructions), AttentionShape(2, 1, 64)
    keys, values = torch.randn(2, 1, 32, 64)
    keys[:, 19:], values[:, 19:] = torch.nan, torch.nan
    block_tables = torch.tensor([[0, 1, 2**30], [2**30] * 3], dtype=torch.int32)
    layout = BatchLayout(2, torch.tensor([17, 18, -1, -1], dtype=torch.int32), block_tables, 16)
    out = attend(backend, shape, 100 * torch.randn(4, 128), layout, LayerCache(keys, values))
    assert out.isfinite().all() and out[:2].all() and not out[2:].any()


@every_instruction_set
def test_slots_and_pages_before_the_window_are_never_read(instructions):
    backend, shape = cpu_backend(instructions), AttentionShape(2, 1, 64, window=12)
    keys, values = torch.randn(2, 1, 32, 64)
    keys[:, :6], values[:, :6] = torch.nan, torch.nan
    block_tables = torch.tensor([[2**30, 2**30, 0, 1]], dtype=torch.int32)
    layout = BatchLayout(2, torch.tensor([49, 50], dtype=torch.int32), block_tables, 16)
    assert attend(backend, shape, torch.randn(2, 128), layout, LayerCache(keys, values)).isfinite().all()
    wider = replace(shape, window=13)
    assert attend(backend, wider, torch.randn(2, 128), layout, LayerCache(keys, values))[0].isnan().all()
