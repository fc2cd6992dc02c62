"""Checks that a row's bits depend on neither its batch, its slots, a tile's free values nor a fast path."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from ssd_kernels.operands import BatchLayout, Packing, Scratch
from ssd_kernels.tiles import Shape
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.models.forward import Model
from ssd_tune.selftest.fused import reduction_differences, rope_differences
from ssd_tune.selftest.result import Part, StageResult, pass_or_fail
from ssd_tune.selftest.scope import CAPACITY, MOST_ROWS, Scope, differing_bits
from ssd_tune.selftest.tile_sets import free_tiles

_LENGTH = 4 * MOST_ROWS + 2  # its last tokens cross a page and a block of keys
_PAGES = math.ceil(_LENGTH / CAPACITY.page_size)
_ROW_COUNTS = (1, 2, 3, 8, 16, 17, 40, 64, 65, 128)
_SCRATCH = _PAGES * CAPACITY.page_size  # the first slot after the text's pages
_PACKED_ROWS = (0, 3, 0, 0, 11, 1, 0, 4, 0)
_TRUNK, _TREE_DEPTH = 3, 5
_REPLAYS = 16
_REDUCTIONS = ((2, 200, 3), (4, 8192, 32), (8, 5120, 1))  # ranks, hidden, rows


def parts(scope: Scope) -> list[Part]:
    checks = [partial(check, scope) for check in (batches, fast_paths, _fused)]
    return [*(partial(tiles, scope, shape) for shape in read_config(scope.small).shapes().calls), *checks]


class _Text:
    """A text in a model's cache, and the logits after its last MOST_ROWS tokens."""

    def __init__(self, model: Model) -> None:
        self.model, self._device = model, model.backend.device
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(model.vocabulary, (_LENGTH,), generator=generator, dtype=torch.int32)
        self._tokens = tokens.to(self._device)
        self._table = torch.randperm(_PAGES, generator=generator, dtype=torch.int32)[None].to(self._device)
        for end in range(2, _LENGTH + 1, MOST_ROWS):
            self.expected = self.logits(model, range(max(0, end - MOST_ROWS), end))

    def logits(
        self, model: Model, positions: range, offset: int = 0, scratch: Scratch | None = None
    ) -> Tensor:
        starts = self.ints(positions)
        rows = BatchLayout(len(starts), starts, self._table, CAPACITY.page_size, offset, scratch)
        return _run(model, self._tokens[starts + offset], rows)

    def ints(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)

    def replayed(self, rows: int) -> Iterator[Tensor]:
        """Yields the last rows' logits from replays of one captured step, whose kernels follow closely."""
        positions = torch.arange(_LENGTH - rows, _LENGTH, dtype=torch.int32, device=self._device)
        model, layout = self.model, BatchLayout(rows, positions, self._table, CAPACITY.page_size)
        tokens, results = self._tokens[-rows:].clone(), []
        replay = model.backend.capture(lambda: results.append(model.logits(model.forward(tokens, layout))))
        for _ in range(_REPLAYS):
            replay()
            yield results[-1]
            results[-1].fill_(torch.nan)

    def differences(self, model: Model, rows: int) -> int:
        """Runs the last rows again. Their keys and values are wiped first, so that each must be written."""
        self._wipe(rows)
        return differing_bits(self.logits(model, range(_LENGTH - rows, _LENGTH)), self.expected[-rows:])

    def packed_differences(self) -> int:
        """Runs the last rows again, dealt to requests of several sizes. An empty one has the wrong pages."""
        rows = sum(_PACKED_ROWS)
        positions = self.ints(range(_LENGTH - rows, _LENGTH))
        tables = torch.cat([self._table if count else self._table.flip(1) for count in _PACKED_ROWS])
        requests = [request for request, count in enumerate(_PACKED_ROWS) for _ in range(count)]
        packing = Packing(self.ints(requests), self.ints([0, *accumulate(_PACKED_ROWS)]))
        layout = BatchLayout(max(_PACKED_ROWS), positions, tables, CAPACITY.page_size, packing=packing)
        self._wipe(rows)
        return differing_bits(_run(self.model, self._tokens[-rows:], layout), self.expected[-rows:])

    def tree_differences(self) -> int:
        """Runs the last rows again as a path in a tree, deepest first, each after a sibling of another token.

        The path's last _TREE_DEPTH rows and every sibling are in scratch slots.
        """
        path, fork = range(_LENGTH - 1, _LENGTH - 1 - _TRUNK - _TREE_DEPTH, -1), _LENGTH - _TREE_DEPTH
        positions, forks, slots = [], [], []
        for position in path:
            ancestors = [_SCRATCH + 2 * (_LENGTH - each) for each in range(fork, position)]
            sibling = _SCRATCH + 2 * (_LENGTH - position) + 1
            for own in ([sibling], [sibling - 1] if position >= fork else []):
                positions.append(position)
                forks.append(position + 1 - len(ancestors + own))
                slots.append((ancestors + own + [_SCRATCH] * _TREE_DEPTH)[:_TREE_DEPTH])
        scratch, tokens = Scratch(self.ints(forks), self.ints(slots)), self._tokens[positions]
        tokens[::2] = (tokens[::2] + 1) % self.model.vocabulary
        layout = BatchLayout(len(tokens), self.ints(positions), self._table, CAPACITY.page_size, 0, scratch)
        self._wipe(len(path))
        found = _run(self.model, tokens, layout)[1::2].flip(0)
        return differing_bits(found, self.expected[-len(path) :])

    def _wipe(self, rows: int) -> None:
        positions, page = torch.arange(_LENGTH - rows, _LENGTH, device=self._device), CAPACITY.page_size
        slots = self._table[0, positions // page] * page + positions % page
        for layer in self.model.cache.layers:
            layer.keys[:, slots] = layer.values[:, slots] = 0


def _run(model: Model, tokens: Tensor, layout: BatchLayout) -> Tensor:
    logits = model.logits(model.forward(tokens, layout))
    result = logits.clone()
    logits.fill_(torch.nan)  # or a head that wrote nothing would pass next time
    return result


def batches(scope: Scope) -> Iterator[StageResult]:
    with closing(scope.open()) as backend:
        text = _Text(scope.small_model(backend))
        for count in _ROW_COUNTS:
            yield _equal(f"logits of {count} rows against {MOST_ROWS}", text.differences(text.model, count))
        depths = 3
        forks = range(_LENGTH - depths - 5, _LENGTH - depths + 1)
        scratch = Scratch.consecutive(text.ints(forks), _SCRATCH, depths)
        on_branches = [text.logits(text.model, forks, depth, scratch) for depth in range(depths)][-1]
        yield _equal(
            "logits on branches against pages", differing_bits(on_branches, text.expected[-len(forks) :])
        )
        yield _equal("logits of a packed step against a plain one", text.packed_differences())
        yield _equal("logits in a tree against pages", text.tree_differences())


def fast_paths(scope: Scope) -> Iterator[StageResult]:
    with closing(scope.open(fast_paths=False)) as plain:
        expected = _Text(scope.small_model(plain)).expected
    with closing(scope.open()) as backend:
        text, paths = _Text(scope.small_model(backend)), ", ".join(backend.fast_paths) or "none"
        for rows in scope.tile_rows:
            wrong = sum(differing_bits(logits, expected[-rows:]) for logits in text.replayed(rows))
            yield _equal(f"{rows} rows replayed with fast paths ({paths}) against without", wrong)


def _fused(scope: Scope) -> Iterator[StageResult]:
    shapes = read_config(scope.small).shapes()
    with closing(scope.open()) as backend:
        for rows in scope.tile_rows:
            yield _equal(
                f"linear_rope at {rows} rows against two ops", rope_differences(backend, shapes, rows)
            )
        for ranks, hidden, rows in _REDUCTIONS if backend.reads_peer_memory else ():
            name = f"reduce_rms_norm of {ranks} x {rows} x {hidden} against add_rms_norm"
            yield _equal(name, reduction_differences(backend, ranks, rows, hidden))


def tiles(scope: Scope, shape: Shape) -> Iterator[StageResult]:
    """Runs the whole model under each tile, so that the op is launched just as an engine launches it."""
    with closing(scope.open()) as backend:
        text, count = _Text(scope.small_model(backend)), 0
        for tile in free_tiles(backend, shape, max(scope.tile_rows)):
            model = text.model.with_tiles({shape.key: dict.fromkeys(scope.tile_rows, tile)})
            if wrong := [rows for rows in scope.tile_rows if text.differences(model, rows)]:
                yield pass_or_fail(f"{shape.key} under {tile}", False, f"bits change at {wrong} rows")
                text = _Text(text.model)  # that tile has spoilt the cache
            else:
                count += 1
        yield pass_or_fail(f"{shape.key} under other tiles", count > 0, f"{count} tiles keep the bits")


def _equal(name: str, wrong: int) -> StageResult:
    return pass_or_fail(name, not wrong, f"{wrong} values differ")
