"""Picks each op's tile from the table that the runtime was handed."""

import logging
from collections.abc import Hashable, Sequence
from copy import copy

from ssd_kernels.backend import Backend
from ssd_kernels.tiles import Shape, Slowdown, Tile, TileTable, find_tile
from ssd_runtime.errors import InputError
from ssd_runtime.models.reduce_methods import Method, ReduceShape
from ssd_runtime.models.shapes import ModelShapes

logger = logging.getLogger(__name__)


def held_parameters(backend: Backend, shape: Shape) -> Sequence[str]:
    """Returns the tile parameters that must have one value at every row count."""
    return backend.order_parameters(shape) if backend.numerics.deterministic else ()


class Tiling:
    def __init__(
        self, backend: Backend, shapes: ModelShapes, table: TileTable, reduction: ReduceShape | None = None
    ) -> None:
        self._backend, self._shapes = backend, shapes
        self.reduction = reduction
        """The table's key for a reduction, and the methods that it can use. None on one rank."""
        self._problems: dict[Hashable, str | None] = {}  # on a GPU, finding one compiles the tile
        self._adopt(table)

    def with_table(self, table: TileTable) -> "Tiling":
        if table == self._table:
            return self
        other = copy(self)
        other._adopt(table)
        return other

    def tile(self, shape: Shape, rows: int) -> Tile:
        if (shape, rows) not in self._chosen:
            tile = find_tile(self._table, shape, rows, self._backend.default_tile)
            if tile is None:
                tile = self._unlisted(shape, rows)
            elif isinstance(problem := self._problem(shape, rows, tile), Slowdown):
                logger.warning(
                    "The tile for %s at %d rows may be slow: %s. Retune.", shape.key, rows, problem
                )
            elif problem:
                raise InputError(f"The tile for {shape.key} at {rows} rows cannot run: {problem}. Retune.")
            self._chosen[shape, rows] = tile
        return self._chosen[shape, rows]

    def method(self, rows: int) -> Method | None:
        """Returns how a pass of this size adds the ranks' sums."""
        return self.reduction.choose(self._table, rows) if self.reduction else None

    def pass_key(self, rows: int, logit_rows: int = 0) -> Hashable:
        """Returns a key that is equal for tables which give the same tiles to a pass of this size."""
        if (rows, logit_rows) not in self._keys:
            shapes = self._shapes
            used = (shape for layer in dict.fromkeys(shapes.per_layer) for shape in (layer.attention, *layer))
            tiles = [self.tile(shape, rows) for shape in used]
            tiles += [self.tile(shapes.head, logit_rows)] if logit_rows else []
            self._keys[rows, logit_rows] = self.method(rows), *(frozenset(tile.items()) for tile in tiles)
        return self._keys[rows, logit_rows]

    def order_values(self) -> dict[str, list[int | None]]:
        """Returns, by op, the values of the tile parameters that set the order of its sums."""
        return {
            shape.key: [self.tile(shape, 1).get(name) for name in self._backend.order_parameters(shape)]
            for shape in self.sum_order
        }

    def _adopt(self, table: TileTable) -> None:
        self._table = {key: {rows: dict(tile) for rows, tile in each.items()} for key, each in table.items()}
        self._chosen: dict[tuple[Shape, int], Tile] = {}
        self._keys: dict[tuple[int, int], Hashable] = {}
        self.sum_order = {shape: self._one_order(shape) for shape in self._shapes.calls}
        """The tile values that set the bits of each op's result, where the table gives any."""

    def _unlisted(self, shape: Shape, rows: int) -> Tile:
        """Returns the default tile in the table's order of sums, or a listed tile if that one cannot run."""
        default = self._backend.default_tile(shape, rows)
        tile = {**default, **self.sum_order[shape]}
        if tile == default or not self._problem(shape, rows, tile):
            return tile
        listed = self._table[shape.key]
        return listed[min((count for count in listed if count >= rows), default=max(listed))]

    def _problem(self, shape: Shape, rows: int, tile: Tile) -> str | None:
        key = shape, rows, frozenset(tile.items())
        if key not in self._problems:
            self._problems[key] = self._backend.tile_problem(shape, rows, tile)
        return self._problems[key]

    def _one_order(self, shape: Shape) -> Tile:
        names = held_parameters(self._backend, shape)
        tiles = self._table.get(shape.key, {}).values()
        orders = [{name: tile[name] for name in names if name in tile} for tile in tiles]
        if any(order != orders[0] for order in orders):
            raise InputError(
                f"The tiles for {shape.key} differ in {', '.join(names)}, which would make tokens depend on "
                "the batch. Use one value at every row count, or set deterministic to false."
            )
        return orders[0] if orders else {}
