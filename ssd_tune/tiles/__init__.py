"""Tunes one model's tiles, for each of its kernels and row counts. The search's tiles pass calls it."""

from ssd_tune.tiles.tuning import KernelGain, TileResult, tune_tiles

__all__ = ["KernelGain", "TileResult", "tune_tiles"]
