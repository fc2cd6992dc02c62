"""Picks each op's tile from the table that the runtime was handed."""

from ssd_kernels.backend import Backend
from ssd_kernels.tiles import Shape, Tile, TileTable, find_tile
from ssd_runtime.errors import InputError
from ssd_runtime.models.config import ModelShapes


class Tiling:
    def __init__(self, backend: Backend, shapes: ModelShapes, table: TileTable) -> None:
        self._backend, self._table = backend, table
        self._chosen: dict[tuple[Shape, int], Tile] = {}
        used: list[Shape] = [shapes.attention, *shapes.linear_calls]
        self.sum_order = {shape: self._one_order(shape) for shape in used}
        """The tile values that set the bits of each op's result, where the table gives any."""

    def tile(self, shape: Shape, rows: int) -> Tile:
        if (shape, rows) not in self._chosen:
            tile = find_tile(self._table, shape, rows)
            if tile is None:
                tile = {**self._backend.default_tile(shape, rows), **self.sum_order[shape]}
            elif problem := self._backend.tile_problem(shape, rows, tile):
                raise InputError(f"The tile for {shape.key} at {rows} rows cannot run: {problem}. Retune.")
            self._chosen[shape, rows] = tile
        return self._chosen[shape, rows]

    def order_values(self) -> dict[str, list[int | None]]:
        """Returns, by op, the values of the tile parameters that set the order of its sums."""
        return {
            shape.key: [self.tile(shape, 1).get(name) for name in self._backend.order_parameters(shape)]
            for shape in self.sum_order
        }

    def _one_order(self, shape: Shape) -> Tile:
        names = self._backend.order_parameters(shape) if self._backend.numerics.deterministic else ()
        tiles = self._table.get(shape.key, {}).values()
        orders = [{name: tile[name] for name in names if name in tile} for tile in tiles]
        if any(order != orders[0] for order in orders):
            raise InputError(
                f"The tiles for {shape.key} differ in {', '.join(names)}, which would make tokens depend on "
                "the batch. Use one value at every row count, or set deterministic to false."
            )
        return orders[0] if orders else {}
