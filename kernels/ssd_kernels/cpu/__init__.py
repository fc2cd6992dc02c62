"""Small C kernels, compiled on first use for this processor and replayed on a thread pool."""

import ctypes
import logging
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ssd_kernels.cpu.builds import core_build
from ssd_kernels.cpu.compiler import load_library
from ssd_kernels.cpu.experts import CpuExperts
from ssd_kernels.cpu.sampling import CpuSampling
from ssd_kernels.errors import BackendUnavailable
from ssd_kernels.numerics import Numerics
from ssd_kernels.processor import InstructionSet, supported_sets
from ssd_kernels.tiles import TileTable

logger = logging.getLogger(__name__)


class CpuBackend(CpuExperts, CpuSampling):
    """The C kernels on a thread pool, in which the calling thread does the first core's share."""


def create(
    numerics: Numerics,
    device: str = "cpu",
    *,
    cores: Sequence[int] = (0,),
    pin: bool = False,
    cache_dir: Path | None = None,
    instructions: str | None = None,
    **_: object,
) -> CpuBackend:
    """Opens the back end on one of `supported_sets()`: by default, the fastest that can be built."""
    if device.partition(":")[0] != "cpu":
        raise BackendUnavailable(f"The cpu back end cannot run on {device}. Use the triton back end there.")
    sets = supported_sets()
    if instructions is None:
        chosen, library = _fastest_built(cache_dir)
    elif instructions in sets:
        chosen, library = sets[instructions], load_library(*core_build(sets[instructions]), cache_dir)
    else:
        raise BackendUnavailable(f"This processor does not run {instructions}. Use one of {', '.join(sets)}.")
    return CpuBackend(numerics, chosen, library, cores, pin, cache_dir)


def runnable_tiles(table: TileTable, cache_dir: Path | None) -> TileTable:
    """Returns the table without the shapes whose blocks only a faster set than the built one has."""
    blocks = {
        shape: [(tile.get("rows", 1), tile["panels"]) for tile in tiles.values() if "panels" in tile]
        for shape, tiles in table.items()
    }
    if not any(blocks.values()):
        return table
    built, _ = _fastest_built(cache_dir)
    if built.name == next(iter(supported_sets())):
        return table
    return {shape: table[shape] for shape in table if all(built.has_block(*each) for each in blocks[shape])}


def _fastest_built(cache_dir: Path | None) -> tuple[InstructionSet, ctypes.CDLL]:
    return _build_fastest(cache_dir, os.environ.get("CC"), os.environ.get("PATH"))


@cache
def _build_fastest(cache_dir: Path | None, *_compiler: str | None) -> tuple[InstructionSet, ctypes.CDLL]:
    """Steps down through the sets until one is cached or compiles. It is done once for each compiler."""
    failures: list[tuple[str, BackendUnavailable]] = []
    for each in supported_sets().values():
        try:
            library = load_library(*core_build(each), cache_dir)
        except BackendUnavailable as error:
            failures.append((each.name, error))
            continue
        if failures:
            message = "The cpu kernels use %s in place of %s: slower, and tokens may differ at near-ties. %s"
            logger.warning(message, each.name, *failures[0])
        return each, library
    raise failures[-1][1]
