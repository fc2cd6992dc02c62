"""The cpu back end on each instruction set that this machine runs."""

import pytest

from ssd_kernels.cpu import create
from ssd_kernels.numerics import Numerics
from ssd_kernels.processor import supported_sets

# VNNI changes only the products of integers.
every_instruction_set = pytest.mark.parametrize(
    "instructions", [name for name in supported_sets() if not name.endswith("_vnni")]
)


def cpu_backend(instructions=None, *, activations="fp32", kv="fp32", threads=3, **more):
    return create(Numerics("cpu", activations, kv), cores=range(threads), instructions=instructions, **more)
