"""The tile pass: the fastest tile for each of a model's kernels and row counts."""

from ssd_tune.tiles.tuning import KernelGain, TileResult, tune_tiles

__all__ = ["KernelGain", "TileResult", "tune_tiles"]
