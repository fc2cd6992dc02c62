"""Tests the kernels, graphs and decoding modes on one device, offline and on random weights."""

from ssd_tune.selftest.runner import run_selftest

__all__ = ["run_selftest"]
