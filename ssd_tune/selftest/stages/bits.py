"""Checks that a row's bits depend on neither its batch, its keys' slots nor a tile's free parameters."""

import math
from collections.abc import Iterator
from contextlib import closing

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.operands import BatchLayout, Scratch
from ssd_kernels.profiling import layer_cases
from ssd_kernels.profiling.inputs import CaseInputs
from ssd_kernels.tiles import LinearShape, Shape, Tile
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.models.forward import Model
from ssd_tune.selftest.result import StageResult, pass_or_fail
from ssd_tune.selftest.scope import CAPACITY, MOST_ROWS, Scope, differing_bits

_LENGTH = 4 * MOST_ROWS + 2  # its last tokens cross a page and a block of keys
_PAGES = math.ceil(_LENGTH / CAPACITY.page_size)
_ROW_COUNTS = (1, 2, 3, 8, 16, 17, 40, 64, 65, 128)


def run(scope: Scope) -> Iterator[StageResult]:
    with closing(scope.open()) as backend:
        yield from _logits(scope.small_model(backend))
        shapes = read_config(scope.small).shapes()
        for shape in (shapes.attention, shapes.down):
            yield _tiles(backend, shape)


def _logits(model: Model) -> Iterator[StageResult]:
    device, generator = model.backend.device, torch.Generator().manual_seed(0)
    text = torch.randint(model.vocabulary, (_LENGTH,), generator=generator, dtype=torch.int32).to(device)
    table = torch.randperm(_PAGES, generator=generator, dtype=torch.int32)[None].to(device)

    def logits(positions: range, offset: int = 0, scratch: Scratch | None = None) -> Tensor:
        starts = torch.tensor(positions, dtype=torch.int32, device=device)
        rows = BatchLayout(len(starts), starts, table, CAPACITY.page_size, offset, scratch)
        return model.logits(model.forward(text[starts + offset], rows)).clone()

    for end in range(2, _LENGTH + 1, MOST_ROWS):
        expected = logits(range(max(0, end - MOST_ROWS), end))
    for count in _ROW_COUNTS:
        wrong = differing_bits(logits(range(_LENGTH - count, _LENGTH)), expected[-count:])
        yield pass_or_fail(f"logits of {count} rows against {MOST_ROWS}", not wrong, f"{wrong} values differ")

    depths, scratch = 3, Scratch(_PAGES * CAPACITY.page_size, 3)
    forks = range(_LENGTH - depths - 5, _LENGTH - depths + 1)
    on_branches = [logits(forks, depth, scratch) for depth in range(depths)][-1]
    wrong = differing_bits(on_branches, expected[-len(forks) :])
    yield pass_or_fail("logits on branches against pages", not wrong, f"{wrong} values differ")


def _tiles(backend: Backend, shape: Shape) -> StageResult:
    def result(tile: Tile) -> Tensor:
        inputs = CaseInputs(backend, backend.buffer_type, seed=0)
        if not isinstance(shape, LinearShape):
            return layer_cases.attention(inputs, shape, tile=tile)[0]
        weight = backend.pack(shape, inputs.normal(shape.outputs, shape.inputs))
        out = inputs.matrix(rows, shape.outputs)  # in fp32, so that rounding hides no difference
        backend.linear(inputs.buffer(rows, shape.inputs), weight, out, tile)
        return out

    rows = 12
    default, fixed = backend.default_tile(shape, rows), backend.order_parameters(shape)
    changes = [
        {name: value}
        for name, values in backend.tile_choices(shape).items()
        for value in sorted({min(values), max(values)} - {default[name]})
        if name not in fixed and backend.tile_problem(shape, rows, {**default, name: value}) is None
    ]
    expected = result(default)
    wrong = [change for change in changes if differing_bits(result({**default, **change}), expected)]
    name = f"{shape.key} under {len(changes)} other tiles"
    return pass_or_fail(name, not wrong, f"bits change with {wrong or 'none'}")
