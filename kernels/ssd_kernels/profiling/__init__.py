"""Checks and times any back end."""

from ssd_kernels.profiling.checks import Check, check_case, check_ops
from ssd_kernels.profiling.limits import Roofline, multiply_rate, read_bandwidth
from ssd_kernels.profiling.shape_bench import ShapeBench, open_bench

__all__ = [
    "Check",
    "Roofline",
    "ShapeBench",
    "check_case",
    "check_ops",
    "multiply_rate",
    "open_bench",
    "read_bandwidth",
]
