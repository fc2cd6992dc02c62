"""Checks and times any back end."""

from ssd_kernels.profiling.checks import QUANTISED_FORMATS, Check, check_case, check_ops
from ssd_kernels.profiling.limits import Roofline, multiply_rate, read_bandwidth
from ssd_kernels.profiling.op_benches import open_bench
from ssd_kernels.profiling.shape_bench import ShapeBench

__all__ = [
    "QUANTISED_FORMATS",
    "Check",
    "Roofline",
    "ShapeBench",
    "check_case",
    "check_ops",
    "multiply_rate",
    "open_bench",
    "read_bandwidth",
]
