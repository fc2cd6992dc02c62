"""Which tile values are tried: search_spaces/tiles/<back end>.yaml."""

import math
import random
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ssd_kernels.backend import Backend
from ssd_kernels.tiles import AttentionShape, ExpertsShape, LinearShape, Shape, Tile
from ssd_runtime.errors import InputError
from ssd_runtime.validation import did_you_mean
from ssd_tune.settings.presets import packaged
from ssd_tune.settings.yaml_files import Yaml, read_yaml

Choices = Mapping[str, Sequence[int]]
TileKey = tuple[tuple[str, int], ...]

_OPS = (LinearShape.op, ExpertsShape.op, AttentionShape.op)


@dataclass(frozen=True)
class TileSpace:
    path: Path
    file: Yaml

    def choices(self, backend: Backend, shape: Shape) -> Choices:
        """Returns, for each tile parameter, the listed values that the back end accepts. It may be none."""
        accepted, listed = backend.tile_choices(shape), self.file.content.get(shape.op) or {}
        for name in listed:
            if name not in accepted:
                hint = did_you_mean(str(name), list(accepted))
                raise self.error(f"{shape.op}.{name}", f"{shape.op} has no tile parameter {name!r}. {hint}")
        return {name: sorted(set(listed.get(name, ())) & set(values)) for name, values in accepted.items()}

    def error(self, key: str, message: str) -> InputError:
        return InputError(f"{self.path}, line {self.file.lines.get(key, 1)}: {message}")


class TileGrid:
    """The tiles of one study. A parameter's values are in order, so a step is a move to the next one."""

    def __init__(self, choices: Choices, baseline: Tile, held: Container[str] = ()) -> None:
        self.values = {
            name: sorted({baseline[name], *(() if name in held else listed)})
            for name, listed in choices.items()
        }
        self.baseline: TileKey = tuple((name, baseline[name]) for name in choices)
        self.size = math.prod(map(len, self.values.values()))

    def indices(self, tile: TileKey) -> dict[str, int]:
        return {name: self.values[name].index(value) for name, value in tile}

    def at(self, indices: Mapping[str, int]) -> TileKey:
        return tuple((name, values[indices[name]]) for name, values in self.values.items())

    def steps(self, first: TileKey, second: TileKey) -> int:
        pairs = zip(self.indices(first).values(), self.indices(second).values(), strict=True)
        return sum(abs(one - other) for one, other in pairs)

    def neighbours(self, tile: TileKey) -> list[TileKey]:
        here = self.indices(tile)
        moves = [(name, index + step) for name, index in here.items() for step in (-1, 1)]
        return [self.at(here | {name: to}) for name, to in moves if 0 <= to < len(self.values[name])]

    def nearest(self, count: int) -> dict[TileKey, int]:
        """Returns the tiles nearest to the baseline, with their steps from it. They are always the same."""
        found, ring = {self.baseline: 0}, [self.baseline]
        while ring and len(found) < count:
            steps = found[ring[0]] + 1
            ring = sorted({each for tile in ring for each in self.neighbours(tile)} - found.keys())
            ring = random.Random(0).sample(ring, min(len(ring), count - len(found)))
            found |= dict.fromkeys(ring, steps)
        return found


def load_space(backend_name: str, config_dir: Path | None = None) -> TileSpace:
    """Reads the back end's tile space from the user's search_spaces/tiles/, or else the packaged one."""
    name = Path("tiles", f"{backend_name}.yaml")
    own = (config_dir or Path()) / "search_spaces" / name
    path = own if own.is_file() else packaged("search_spaces") / name
    space = TileSpace(path, read_yaml(path))
    for op, parameters in space.file.content.items():
        if op not in _OPS:
            raise space.error(op, f"there is no op {op!r}. {did_you_mean(str(op), list(_OPS))}")
        if not isinstance(parameters, dict | None):
            raise space.error(op, f"{op} must hold lines of the form `parameter: [1, 2, 4]`.")
        for parameter, values in (parameters or {}).items():
            if not isinstance(values, list) or any(type(value) is not int for value in values):
                message = f"{parameter} must be a list of integers, like [1, 2, 4]."
                raise space.error(f"{op}.{parameter}", message)
    return space
