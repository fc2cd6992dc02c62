"""A few tiles that between them hold each value of each free parameter, and each pair of such values."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, product

from ssd_kernels.backend import Backend
from ssd_kernels.tiles import Shape, Tile


def pairwise(choices: Mapping[str, Sequence[int]]) -> Iterator[Tile]:
    """Yields combinations, each with the most pairs of values that no earlier one has, until none is left."""
    tiles = product(*([(name, value) for value in values] for name, values in choices.items()))
    uncovered = {tile: set(combinations(tile, min(2, len(tile)))) for tile in tiles}
    while covered := set(uncovered[best := max(uncovered, key=lambda tile: len(uncovered[tile]))]):
        yield dict(best)
        for pairs in uncovered.values():
            pairs -= covered


def free_tiles(backend: Backend, shape: Shape, rows: int) -> Iterator[Tile]:
    """Yields tiles that must give the default's bits. A pair is left out if its tile does not fit."""
    default, fixed = backend.default_tile(shape, rows), backend.order_parameters(shape)
    free = {name: values for name, values in backend.tile_choices(shape).items() if name not in fixed}
    seen = set(default.items())
    for change in pairwise(free):
        if backend.tile_problem(shape, rows, tile := {**default, **change}) is None:
            seen |= change.items()
            yield tile
    for name, values in free.items():
        for tile in ({**default, name: value} for value in values if (name, value) not in seen):
            if backend.tile_problem(shape, rows, tile) is None:
                yield tile
