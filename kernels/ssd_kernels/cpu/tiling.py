"""The cpu back end's tile parameters. None of them changes the order of a sum."""

from collections.abc import Mapping, Sequence

from ssd_kernels.cpu.panels import LONGEST_RUN
from ssd_kernels.cpu.running import CpuRunner
from ssd_kernels.errors import InvalidTile
from ssd_kernels.tiles import ExpertsShape, LinearShape, Shape, Tile

_MAX_BLOCK_ROWS = 12  # c/linear_block.h
_DEPTHS = (32, 64, 128, 256, 512, 1024, 2048)
_TURN_PANELS = 4
_AVX2_WIDE_BLOCK = 4  # rows times panels; 3 by 2 leaves too few registers for its weights
_AVX2_PREFETCH = {1: 4096, 2: 1024, 4: 512}  # by panels: each is a stream, and all share the L1 cache


class CpuTiling(CpuRunner):
    def tile_choices(self, shape: Shape) -> Mapping[str, Sequence[int]]:
        """Returns each parameter's values. docs/kernels.md says what the parameters mean."""
        if not isinstance(shape, LinearShape):
            return {
                "queries": (6, 12, 24, 48, 96),
                "values": (16, 32, 64, 128),
                "prefetch": (0, 16, 32, 64, 128),
            }
        panels = self.instructions.panel_counts
        return {
            "rows": range(1, min(_MAX_BLOCK_ROWS, self.instructions.block_limit // panels[0]) + 1),
            "panels": panels,
            "depth": [each for each in _DEPTHS if each >= LONGEST_RUN or not shape.quantization],
            "prefetch": (0, 256, 512, 1024, 2048, 4096, 8192, 16384),
        }

    def default_tile(self, shape: Shape, rows: int) -> Tile:
        if not isinstance(shape, LinearShape):
            return {"queries": 96, "values": 64, "prefetch": 64}
        limit, counts = self.instructions.block_limit, self.instructions.panel_counts
        if isinstance(shape, ExpertsShape):
            rows = min(rows, 2)  # the kernel narrows the block for an expert that has more
        elif rows < limit and self._takes_turns(shape, rows, _TURN_PANELS):  # six rows gain nothing
            return {"rows": limit, "panels": _TURN_PANELS, "depth": 1024, "prefetch": _AVX2_PREFETCH[4]}
        widest = _AVX2_WIDE_BLOCK if self._is_avx2 else limit
        panels = max((count for count in counts if count * rows <= widest), default=counts[0])
        return {
            "rows": min(_MAX_BLOCK_ROWS, limit // panels),
            "panels": panels,
            "depth": 1024,
            "prefetch": _AVX2_PREFETCH[panels] if self._is_avx2 else 4096,
        }

    def tile_problem(self, shape: Shape, rows: int, tile: Tile) -> str | None:
        if (problem := super().tile_problem(shape, rows, tile)) or not isinstance(shape, LinearShape):
            return problem
        block = tile["rows"], tile["panels"]
        if self.instructions.has_block(*block) or self._takes_turns(shape, *block):
            return None
        return f"rows times panels is over {self.instructions.block_limit}, the most that registers hold"

    @property
    def _is_avx2(self) -> bool:
        return self.instructions.name.startswith("avx2")

    def _takes_turns(self, shape: LinearShape, rows: int, panels: int) -> bool:
        """Tells whether the block's panels take turns in the registers: TAKES_TURNS in c/linear_block.h."""
        too_wide = panels == _TURN_PANELS and 1 < rows <= self.instructions.block_limit
        return too_wide and self._is_avx2 and not shape.quantization

    def _check_tile(self, shape: Shape, rows: int, tile: Tile) -> None:
        key = shape, *tile.items()
        if key not in self._valid_tiles:
            if problem := self.tile_problem(shape, rows, tile):
                raise InvalidTile(f"The cpu back end cannot run {shape.key} with this tile: {problem}.")
            self._valid_tiles.add(key)
