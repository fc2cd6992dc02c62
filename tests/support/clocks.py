"""A simulated clock for the tile pass."""

import time
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pkgutil import iter_modules
from types import SimpleNamespace
from unittest.mock import patch

from ssd_tune import tiles

_OTHERS = ("ssd_tune.measure.alternate", "ssd_tune.search.passes.tiles.tuning")


@contextmanager
def tile_clock(now):
    """Only the tile modules see it. Under `time.monotonic` itself, a running server would sleep for hours."""
    names = [f"{tiles.__name__}.{each.name}" for each in iter_modules(tiles.__path__)]
    clock = SimpleNamespace(**vars(time) | {"monotonic": now})
    with ExitStack() as patches:
        for module in map(import_module, [*names, *_OTHERS]):
            if hasattr(module, "time"):
                patches.enter_context(patch.object(module, "time", clock))
        yield
