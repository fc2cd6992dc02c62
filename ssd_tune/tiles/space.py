"""Which tile values are tried: search_spaces/tiles/<back end>.yaml."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ssd_kernels.backend import Backend
from ssd_kernels.tiles import AttentionShape, LinearShape, Shape
from ssd_runtime.errors import InputError
from ssd_runtime.validation import did_you_mean
from ssd_tune.settings.presets import packaged
from ssd_tune.settings.yaml_files import Yaml, read_yaml

Choices = Mapping[str, Sequence[int]]

_OPS = (LinearShape.op, AttentionShape.op)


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
